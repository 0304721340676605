"""Taking a device through the cases. The driver runs in another process, so that its crash or hang costs one case."""

import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

from onnxcl.child import Child, Crashed, Hung
from onnxcl.errors import DeviceError, UnsupportedError
from onnxcl.tools.selftest import worker
from onnxcl.tools.selftest.cases import CASES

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
        self._worker: Child | None = None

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

    def measure_speed(self) -> dict[str, Any] | None:
        """None if the driver fails at it."""
        try:
            if self._worker is None:
                self._start()
            return self._call(max(self._timeout, _START), worker.measure_speed, self._choice)
        except (_Lost, DeviceError):
            return None

    def _ask(self, name: str) -> dict[str, Any]:
        try:
            if self._worker is None:
                self._start()
            return self._call(self._timeout, worker.try_case, name, self._choice)
        except _Lost as lost:
            return {"verdict": lost.verdict, "problem": lost.problem}
        except DeviceError as error:  # the device has gone since an earlier case
            return {"verdict": "failed", "problem": str(error)}

    def _start(self) -> dict[str, Any]:
        self._stop()
        try:
            self._worker = Child({"ONNXCL_CACHE_DIR": self._folder.name, "PYTHONFAULTHANDLER": "1"}, keeps_log=True)
        except OSError:
            raise UnsupportedError(
                "The test starts other processes. Run it as: python -m onnxcl devices --test"
            ) from None
        device = self._call(max(self._timeout, _START), worker.describe, self._choice)
        if "refusal" in device:
            raise DeviceError(device["refusal"])
        return device

    def _call(self, timeout: float, function: Callable[..., dict[str, Any]], *arguments: Any) -> dict[str, Any]:
        assert self._worker is not None
        try:
            return self._worker.call(function, *arguments, timeout=timeout)
        except Crashed as crash:
            status = crash.signal.name if crash.signal else f"status {crash.status}"
            raise _Lost("crashed", f"the process ended with {status}") from None
        except Hung:
            raise _Lost("hung", f"no answer in {timeout:g} s; a slow device may need a longer --timeout") from None

    def _stop(self) -> str:
        """The end of what the process printed."""
        child, self._worker = self._worker, None
        if child is None:
            return ""
        child.end()
        return child.log()
