"""Calling TensorFlow Lite's interpreter in another process, since some files abort it and some loops never end.

This contains accidents. It is no sandbox: the process has the caller's rights.
"""

import contextlib
import functools
import os
import pickle
import subprocess
import sys
import time
import weakref
from pathlib import Path
from typing import Any

from onnxcl.converters.lite import worker


class Crash(Exception):
    """The process ended without an answer."""


class Timeout(Exception):
    pass


def ask(seconds: float, **request: Any) -> list[Any] | str:
    """What `worker.answer` returns."""
    if (child := _worker(os.getpid())) is None:
        return worker.answer(**request)
    try:
        return child.ask(seconds, request)
    except BaseException as error:
        child.end()
        _worker.cache_clear()
        if isinstance(error, Crash) and len(child.sources) > 1:  # an earlier file may have done the harm
            return ask(seconds, **request)
        raise


class _Worker:
    def __init__(self) -> None:
        self.sources: set[int] = set()
        self._child = subprocess.Popen(
            [sys.executable, "-P", worker.__file__],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(str(folder) for folder in sys.path if folder)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # so that a terminal's Ctrl-C is ours to act on
        )
        self.end = weakref.finalize(self, _end, self._child, os.getpid())

    def ask(self, seconds: float, request: dict[str, Any]) -> list[Any] | str:
        assert self._child.stdin is not None and self._child.stdout is not None
        self.sources.add(hash(request["source"]))
        start = time.monotonic()
        try:
            pickle.dump((seconds, request), self._child.stdin, 5)
            self._child.stdin.flush()
            reply: list[Any] | str = pickle.load(self._child.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            raise (Timeout if time.monotonic() - start >= seconds else Crash) from None
        return reply


@functools.cache
def _worker(owner: int) -> _Worker | None:
    """One for each process that converts. None in a frozen or embedded Python, which would start itself again."""
    if getattr(sys, "frozen", False) or not Path(sys.executable or "").name.lower().startswith("python"):
        return None
    try:
        return _Worker()
    except OSError:
        return None


def _end(child: subprocess.Popen[bytes], owner: int) -> None:
    if owner == os.getpid():
        with contextlib.suppress(OSError), child:
            child.kill()
        child.wait()
