"""Taking a device through the cases. The driver runs in another process, so that its crash or hang costs one case."""

from __future__ import annotations

import json
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, Literal, Self

from onnxcl.errors import DeviceError, UnsupportedError
from onnxcl.runtime.opencl.helpers import python_calling
from onnxcl.tools.selftest.cases import CASES
from onnxcl.tools.selftest.worker import serve

_LOG = 4000  # characters from the end of what the process printed
_START = 60.0  # seconds that a process is always given to find its device


@dataclass(frozen=True)
class Outcome:
    name: str
    seconds: float
    verdict: Literal["ok", "mismatch", "failed", "crashed", "hung"]
    error: float | None = None  # the largest error over the largest value
    tolerance: float | None = None
    problem: str | None = None
    kernels: Sequence[str] = ()  # the templates that ran; a trainer does not tell
    log: str = ""  # after a failure


class _Lost(Exception):
    def __init__(self, verdict: Literal["crashed", "hung"], problem: str) -> None:
        self.verdict, self.problem = verdict, problem


class SelfTest:
    """It has a cache of its own, so every kernel is really built, and nothing that a bad driver built is kept."""

    def __init__(self, choice: str | None, timeout: float) -> None:
        self._choice, self._timeout = choice, timeout
        self._folder = tempfile.TemporaryDirectory(prefix="onnxcl-test-", ignore_cleanup_errors=True)
        self._worker: _Worker | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop()
        self._folder.cleanup()

    def describe_device(self) -> dict[str, Any]:
        try:
            return self._start()
        except _Lost as lost:
            raise DeviceError(
                f"An OpenCL driver {lost.verdict} while the devices were listed: {lost.problem}. "
                f"Update it, or uninstall the drivers that you do not use.\n{self._stop()}".rstrip()
            ) from None

    def run(self, names: Iterable[str] = CASES) -> Iterator[Outcome]:
        for name in names:
            began = time.monotonic()
            if CASES[name].needs_new_process:
                self._stop()
            fields = self._ask(name)
            # A failure may have spoilt the driver's context, or the memory of the process.
            log = "" if fields["verdict"] == "ok" else self._stop()
            yield Outcome(name, round(time.monotonic() - began, 2), **fields, log=log)

    def _ask(self, name: str) -> dict[str, Any]:
        try:
            if self._worker is None:
                self._start()
            assert self._worker is not None
            return self._worker.ask(name, self._timeout)
        except _Lost as lost:
            return {"verdict": lost.verdict, "problem": lost.problem}
        except DeviceError as error:  # the device has gone since an earlier case
            return {"verdict": "failed", "problem": str(error)}

    def _start(self) -> dict[str, Any]:
        self._stop()
        self._worker = _Worker(Path(self._folder.name))
        device = self._worker.ask(self._choice, max(self._timeout, _START))
        if "refusal" in device:
            raise DeviceError(device["refusal"])
        return device

    def _stop(self) -> str:
        worker, self._worker = self._worker, None
        return worker.end() if worker else ""


class _Worker:
    def __init__(self, folder: Path) -> None:
        if not (launch := python_calling(serve)):
            raise UnsupportedError("The test starts other processes. Run it as: python -m onnxcl devices --test")
        launch["env"] |= {"ONNXCL_CACHE_DIR": str(folder / "cache"), "PYTHONFAULTHANDLER": "1"}
        self._log, self._replies = folder / "log", SimpleQueue[bytes]()
        with self._log.open("wb") as launch["stderr"]:
            self._process = subprocess.Popen(**launch, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        # On a thread, since Windows cannot wait on a pipe for a limited time.
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as lines:
            for line in lines:
                self._replies.put(line)
        self._replies.put(b"")

    def ask(self, request: str | None, timeout: float) -> dict[str, Any]:
        assert self._process.stdin is not None
        with suppress(OSError):  # then it has ended, which the listener reports
            self._process.stdin.write(json.dumps(request).encode() + b"\n")
            self._process.stdin.flush()
        try:
            line = self._replies.get(timeout=timeout)
            if not line.endswith(b"\n"):
                raise _Lost("crashed", f"the process ended with {_status(self._process.wait(timeout))}")
        except (Empty, subprocess.TimeoutExpired):
            raise _Lost("hung", f"no answer in {timeout:g} s; a slow device may need a longer --timeout") from None
        reply: dict[str, Any] = json.loads(line)
        return reply

    def end(self) -> str:
        """The end of what it printed."""
        assert self._process.stdin is not None
        self._process.kill()
        with suppress(OSError):
            self._process.stdin.close()
        with suppress(subprocess.TimeoutExpired):  # a process that is stuck inside a GPU's driver cannot be killed
            self._process.wait(5)
        return self._log.read_text(errors="replace")[-_LOG:].strip()


def _status(code: int) -> str:
    with suppress(ValueError):
        return signal.Signals(-code).name
    return f"status {code}"
