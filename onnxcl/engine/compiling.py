"""What goes on around a compilation: a long one shows on a terminal, and garbage collection waits."""

import gc
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from onnxcl.runtime.opencl.context import Context

_QUIET_SECONDS, _REFRESH_SECONDS = 2, 0.25
_showing = threading.Lock()  # one line, however many threads compile


@contextmanager
def compiling(context: Context) -> Iterator[None]:
    """A graph is a great many objects, which the collector would go through again and again."""
    done, collects = threading.Event(), gc.isenabled()
    display = threading.Thread(target=_show, args=(context.device.name, done), name="onnxcl-progress", daemon=True)
    if sys.stderr is not None and sys.stderr.isatty():
        with suppress(RuntimeError):  # the process may have no more threads
            display.start()
    gc.disable()
    try:
        yield
    finally:
        if collects:
            gc.enable()
        done.set()
        if display.is_alive():
            display.join()


def _show(device: str, done: threading.Event) -> None:
    start = time.monotonic()
    if done.wait(_QUIET_SECONDS) or not _showing.acquire(blocking=False):
        return
    try:
        line = ""
        while not done.wait(_REFRESH_SECONDS if line else 0):
            line = f"onnxcl is compiling for {device}: {time.monotonic() - start:.0f} s"
            print(f"\r{line}", end="", file=sys.stderr, flush=True)
        print(f"\r{' ' * len(line)}\r", end="", file=sys.stderr, flush=True)
    finally:
        _showing.release()
