"""Moving large arrays to and from a graphics card.

A card reaches only pinned memory, so a driver copies everything else through some of its own, on one thread. Several
threads, each with a pinned piece, do that faster, and one's copy overlaps another's transfer.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import cast

import numpy as np

from onnxcl.graph.dtypes import Data
from onnxcl.runtime.opencl.driver import cl

PIECE = 2**21  # bytes
THREADS = 4


class PinnedStaging:
    """Arrays are bytes. Both ways return once the copy is complete, which is after the queue's earlier work."""

    def __init__(self, queue: cl.CommandQueue) -> None:
        access = cast(cl.map_flags, cl.map_flags.READ | cl.map_flags.WRITE)
        self._buffer = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR, THREADS * PIECE)
        self._pinned: Data = cl.enqueue_map_buffer(queue, self._buffer, access, 0, (THREADS, PIECE), np.dtype("u1"))[0]
        # A thread for each piece, so that callers may share this.
        self._threads = [ThreadPoolExecutor(1, "onnxcl-staging") for _ in range(THREADS)]

    def upload(self, queue: cl.CommandQueue, buffer: cl.Buffer, data: Data) -> None:
        def carry(part: Data, pinned: Data, offset: int) -> None:
            np.copyto(pinned, part)
            cl.enqueue_copy(queue, buffer, pinned, dst_offset=offset, is_blocking=False).wait()

        self._in_pieces(data, carry)

    def download(self, queue: cl.CommandQueue, data: Data, buffer: cl.Buffer) -> None:
        def carry(part: Data, pinned: Data, offset: int) -> None:
            cl.enqueue_copy(queue, pinned, buffer, src_offset=offset, is_blocking=False).wait()
            np.copyto(part, pinned)

        self._in_pieces(data, carry)

    def _in_pieces(self, data: Data, carry: Callable[[Data, Data, int], None]) -> None:
        def work(number: int) -> None:
            for offset in range(number * PIECE, len(data), THREADS * PIECE):
                part = data[offset : offset + PIECE]
                carry(part, self._pinned[number, : len(part)], offset)

        try:
            copies = [thread.submit(work, number) for number, thread in enumerate(self._threads)]
        except RuntimeError:  # Python is exiting, and starts no more work on threads
            for offset in range(0, len(data), PIECE):
                part = data[offset : offset + PIECE]
                carry(part, np.empty_like(part), offset)
            return
        wait(copies)
        for copy in copies:
            copy.result()
