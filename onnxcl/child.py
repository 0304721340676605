"""Calling functions in another Python process: to build beside the caller, or so that a crash or a hang ends there.

This contains accidents. It is no sandbox: the process has the caller's rights.
"""

import faulthandler
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Self, TypeVar
from weakref import finalize

T = TypeVar("T")

_PATIENCE = 5  # seconds for a process to end. One that is stuck inside a GPU's driver cannot even be killed
_LOG = 4000  # bytes from the end of what it printed


class Crashed(Exception):
    """The process ended without an answer."""

    def __init__(self, status: int | None) -> None:
        super().__init__(status)
        self.status = status

    @property
    def signal(self) -> signal.Signals | None:
        with suppress(ValueError):
            return signal.Signals(-(self.status or 0))
        return None


class Hung(Exception):
    """The process gave no answer in time, and has been ended."""


class Child:
    """A process that calls one function at a time, and keeps its modules' state in between.

    Functions, arguments and results are pickled. An exception in a function is a crash. The process ends with this
    object, or with the caller, however that ends.
    """

    def __init__(self, environment: Mapping[str, str] | None = None, *, keeps_log: bool = False) -> None:
        """Raises OSError if no process can be started."""
        if getattr(sys, "frozen", False) or not Path(sys.executable or "").name.lower().startswith("python"):
            raise OSError("a frozen program or an embedded interpreter would start itself again")
        self._log = tempfile.TemporaryFile() if keeps_log else None  # noqa: SIM115
        path = os.pathsep.join(str(folder) for folder in sys.path if folder)
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
            env={**os.environ, "PYTHONPATH": path, **(environment or {})},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log or subprocess.DEVNULL,
            # A terminal's Ctrl-C is the caller's to act on. On Windows, that takes a console of its own, kept hidden.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
        self.end = finalize(self, _kill, self.process, os.getpid())
        if self._log is not None:
            finalize(self, self._log.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.end()

    @property
    def is_alive(self) -> bool:
        return self.end.alive and self.process.poll() is None

    def call(self, function: Callable[..., T], *arguments: Any, timeout: float | None = None) -> T:
        if timeout is not None:
            return self.wait(self.submit(function, *arguments, timeout=timeout), timeout)
        try:
            return _exchange(self.process, function, arguments, None)
        except BaseException:
            self.end()  # it may be busy, or have been sent half a request
            raise

    def submit(self, function: Callable[..., T], *arguments: Any, timeout: float | None = None) -> Future[T]:
        """Start a call on a thread, since Windows cannot wait on a pipe for a limited time."""
        future, process = Future[T](), self.process

        def exchange() -> None:
            try:
                future.set_result(_exchange(process, function, arguments, timeout))
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=exchange, daemon=True).start()
        return future

    def wait(self, call: Future[T], timeout: float) -> T:
        try:
            return call.result(timeout)
        except BaseException as error:
            self.end()
            if isinstance(error, TimeoutError):
                raise Hung from None
            raise

    def finish(self) -> None:
        """End an idle process in good order, so that it removes its temporary files."""
        assert self.process.stdin is not None
        with suppress(OSError, subprocess.TimeoutExpired):
            self.process.stdin.close()
            self.process.wait(_PATIENCE)
        self.end()

    def log(self) -> str:
        """The end of what a process with `keeps_log` has printed."""
        assert self._log is not None
        self._log.seek(max(self._log.seek(0, os.SEEK_END) - _LOG, 0))
        return self._log.read().decode(errors="replace").strip()


def _exchange(
    process: subprocess.Popen[bytes], function: Callable[..., T], arguments: tuple[Any, ...], timeout: float | None
) -> T:
    assert process.stdin is not None and process.stdout is not None
    try:
        pickle.dump((function, arguments, timeout), process.stdin, pickle.HIGHEST_PROTOCOL)
        process.stdin.flush()
        result: T = pickle.load(process.stdout)
    except (OSError, EOFError, pickle.UnpicklingError):
        with suppress(subprocess.TimeoutExpired):
            process.wait(_PATIENCE)
        raise Crashed(process.returncode) from None
    return result


def _kill(process: subprocess.Popen[bytes], owner: int) -> None:
    if owner != os.getpid():  # a forked copy
        return
    _kill_group(process.pid)
    process.kill()
    # Closing a pipe waits for the thread that reads it, so that is done only once the process has gone.
    with suppress(OSError, subprocess.TimeoutExpired):
        process.wait(_PATIENCE)
        for pipe in filter(None, (process.stdout, process.stdin)):
            pipe.close()


def _kill_group(leader: int) -> None:
    """What a child has started, such as a peer's compilers, would go on taking the cores. Windows has no groups."""
    if sys.platform != "win32":
        with suppress(OSError):
            os.killpg(leader, signal.SIGKILL)


def serve() -> None:
    """The child's side. Libraries print and read, so the pipes are taken away from the standard streams."""
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    calls = SimpleQueue[Any]()

    def listen() -> None:
        """The pipe closes however the caller ends, and this notices that even while a function runs."""
        try:
            with suppress(EOFError):
                while True:
                    calls.put(pickle.load(requests))
        finally:
            calls.put(None)
            time.sleep(1)  # in which an idle process ends by itself
            _kill_group(os.getpid())
            os._exit(1)

    threading.Thread(target=listen, daemon=True).start()
    for function, arguments, timeout in iter(calls.get, None):
        if timeout is not None:  # this watchdog needs no help from Python, nor from a caller that has been killed
            faulthandler.dump_traceback_later(min(timeout + _PATIENCE, threading.TIMEOUT_MAX / 2), exit=True)
        pickle.dump(function(*arguments), replies, pickle.HIGHEST_PROTOCOL)
        replies.flush()
        faulthandler.cancel_dump_traceback_later()
        del arguments  # which may be large
