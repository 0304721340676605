"""Building some of a plan's kernels in other processes, since a CPU driver's compiler serves one thread at a time.

A helper only saves time: whatever it fails to deliver, the caller builds itself.
"""

from __future__ import annotations

import hashlib
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

_PATIENCE = 120  # seconds that a helper may take beyond the caller's own share


def python_calling(function: Callable[[], None]) -> dict[str, Any] | None:
    """Popen's arguments. None in a frozen program or an embedded interpreter, which would start itself again."""
    if getattr(sys, "frozen", False) or not Path(sys.executable or "").name.lower().startswith("python"):
        return None
    return {
        "args": [sys.executable, "-P", "-c", f"from {function.__module__} import {function.__name__} as main; main()"],
        "env": os.environ | {"PYTHONPATH": os.pathsep.join(str(folder) for folder in sys.path if folder)},
        "stderr": subprocess.DEVNULL,
    }


def end_with_parent() -> None:
    """For a process whose caller may be killed while it is busy."""

    def follow(parent: int) -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=follow, args=[os.getppid()], daemon=True).start()


class Helper:
    """A process that builds `source` for the driver that `setting` stands for. Leaving `stack` ends it."""

    def __init__(self, stack: ExitStack, setting: str, prelude: str, source: str) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        if not (launch := python_calling(_serve)):
            return
        try:
            # Unbuffered, or on a full disk closing one would fail too.
            request, self._reply = (stack.enter_context(tempfile.TemporaryFile(buffering=0)) for _ in range(2))  # noqa: SIM115
            request.write(json.dumps([setting, prelude, source]).encode())
            request.seek(0)
            self._process = subprocess.Popen(**launch, stdin=request, stdout=self._reply)
        except OSError:
            return
        stack.enter_context(self._process)
        stack.callback(self._process.kill)

    def binary(self) -> bytes | None:
        try:
            if self._process is None or self._process.wait(_PATIENCE):
                return None
        except subprocess.TimeoutExpired:
            return None
        self._reply.seek(0)
        digest, code = self._reply.read(32), self._reply.read()
        return code if digest == hashlib.sha256(code).digest() else None  # a driver may have printed something


def _serve() -> None:
    from onnxcl.runtime.opencl.program import binary_for

    end_with_parent()
    code = binary_for(*json.load(sys.stdin.buffer))
    sys.stdout.buffer.write(hashlib.sha256(code).digest() + code)
