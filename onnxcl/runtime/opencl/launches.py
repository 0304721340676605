"""A call's launches, enqueued as cheaply as the driver allows.

pyopencl asks for an event with every launch. On some drivers, that more than doubles the pause between two kernels.
So all but the last go straight to the C function, which pyopencl has already loaded.
"""

import ctypes
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import pairwise
from typing import Any, TypeAlias

from onnxcl.runtime.opencl.driver import cl

Pair: TypeAlias = tuple[int, int]
Enqueued: TypeAlias = tuple[cl.Kernel, Pair, Pair, Pair | None]  # the global size, the group's size and the offset


class Launches:
    def __init__(self, queue: cl.CommandQueue, launches: list[Enqueued], cuts: Sequence[int] = ()) -> None:
        """With `cuts`, no more than two of the parts between them are in the queue at once: see `pacing`."""
        self._queue, self._launches, self.cuts = queue, launches, cuts
        ends = pairwise([0, *cuts, len(launches)]) if len(cuts) > 1 else ()
        self._parts = [Launches(queue, launches[start:stop]) for start, stop in ends]
        self._direct: list[tuple[Any, ...]] | None = None
        self._is_new = True

    def __len__(self) -> int:
        return len(self._launches)

    def __iter__(self) -> Iterator[Enqueued]:
        return iter(self._launches)

    def enqueue(self) -> cl.Event | None:
        """The event of the last."""
        if self._parts:
            return self._enqueue_parts()
        queue, done, last = self._queue, 0, None
        if _DIRECT is not None and not self._is_new:  # a size that comes only once would not repay the conversion
            if self._direct is None:
                self._direct = [_arguments(queue, *launch) for launch in self._launches[:-1]]
            for arguments in self._direct:
                if _DIRECT(*arguments):
                    break  # pyopencl tries it again, and says what is wrong
                done += 1
        self._is_new = False
        for launch in self._launches[done:]:
            last = cl.enqueue_nd_range_kernel(queue, *launch)
        return last

    def _enqueue_parts(self) -> cl.Event | None:
        last = None
        for part in self._parts:
            earlier, last = last, part.enqueue()
            self._queue.flush()
            if earlier is not None:
                earlier.wait()
        return last


def _arguments(queue: cl.CommandQueue, kernel: cl.Kernel, size: Pair, group: Pair, at: Pair | None) -> tuple[Any, ...]:
    handles = ctypes.c_void_p(queue.int_ptr), ctypes.c_void_p(kernel.int_ptr)
    return *handles, 2, at and _sizes(at), _sizes(size), _sizes(group), 0, None, None


@lru_cache(1024)
def _sizes(pair: Pair) -> Any:
    return (ctypes.c_size_t * 2)(*pair)


def _find_function() -> Callable[..., int] | None:
    """Looked up as the linker did for pyopencl: a preloaded library, such as a simulator, comes before the loader."""
    for library in (None, sys.modules["pyopencl._cl"].__file__) if sys.platform == "linux" else ():
        with suppress(OSError, AttributeError):
            return ctypes.PyDLL(library).clEnqueueNDRangeKernel
    return None


_DIRECT = _find_function()
