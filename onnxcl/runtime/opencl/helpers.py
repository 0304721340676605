"""Processes that build kernels beside the caller, since a CPU driver's compiler serves one thread at a time.

They only save time: whatever one fails to deliver, the caller builds itself.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from onnxcl.child import Child, Crashed

_PATIENCE = 120  # seconds that a helper may take beyond the caller's own part of a build


class _Job(NamedTuple):
    names: list[str]
    size: int
    binary: Future[bytes]


class Helper:
    def __init__(self) -> None:
        """Raises OSError if no process can be started."""
        self._child, self._queue = Child(), ThreadPoolExecutor(1, "onnxcl-helper")
        self._jobs: list[_Job] = []

    @property
    def load(self) -> int:
        """About how much it has yet to build. It is likely to be half way through."""
        return sum(job.size for job in self._jobs if not job.binary.done()) // 2

    def submit(self, names: list[str], size: int, build: Callable[[], bytes]) -> None:
        with suppress(RuntimeError):  # no more threads
            self._jobs.append(_Job(names, size, self._queue.submit(self._child.call, build)))

    @property
    def names(self) -> set[str]:
        return {name for job in self._jobs for name in job.names}

    def binaries(self) -> Iterator[tuple[list[str], bytes]]:
        """Each with the names of its kernels, once."""
        jobs, self._jobs = self._jobs, []
        with suppress(Crashed, TimeoutError, ValueError):  # the last is from the pipe of a process that has crashed
            yield from ((job.names, job.binary.result(_PATIENCE)) for job in jobs if job.names)

    def end(self) -> None:
        self._child.end()
        self._queue.shutdown(cancel_futures=True)
