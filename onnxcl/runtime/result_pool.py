"""Host memory for large results, used again once the caller has dropped them. Fresh pages are slow to touch."""

from collections import defaultdict
from typing import NamedTuple
from weakref import ref

import numpy as np

from onnxcl.graph.dtypes import Data
from onnxcl.runtime.opencl.context import Context
from onnxcl.runtime.opencl.driver import Buffer
from onnxcl.storage.container import aligned_bytes

_KEPT = 2  # for each output, since a caller often holds one result while it asks for the next
_MOST_BYTES = 2**26  # in all


class _Loan(NamedTuple):
    memory: Data
    buffer: Buffer
    holder: ref[Data]  # the array that every view of the result has as its base


class ResultPool:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._loans = defaultdict[int, list[_Loan]](list)

    def take(self, output: int, size: int) -> tuple[Data, Buffer]:
        """`size` bytes, and a buffer that begins with them."""
        loans = self._loans[output]
        returned = [x for x in loans if x.holder() is None and size <= x.memory.size <= 2 * size]
        if returned:
            memory, buffer, _ = returned[0]
        else:
            buffer = self._context.wrap(memory := aligned_bytes(size))
        loans[:] = [x for x in loans if x.memory is not memory][1 - _KEPT :]
        holder = np.frombuffer(memory.data, np.uint8, size)
        if memory.size + sum(x.memory.size for some in self._loans.values() for x in some) <= _MOST_BYTES:
            loans.append(_Loan(memory, buffer, ref(holder)))
        return holder, buffer

    def clear(self) -> None:
        self._loans.clear()
