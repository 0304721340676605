"""Uploads and downloads that run beside a device's kernels, rather than in turn with them."""

from onnxcl.graph.dtypes import Data
from onnxcl.runtime.array import Array, array_on, download
from onnxcl.runtime.opencl.context import Context, await_all
from onnxcl.runtime.opencl.driver import Buffer, Event, driver_errors


class TransferQueue:
    """The transfers of one call after another."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._spare: list[Buffer] = []  # from the last call that ended

    def upload(self, data: Data, used: list[Buffer]) -> Array:
        """A copy of a contiguous array. Its buffer is added to `used`, for `finish`."""
        self._context.check()
        fitting = [n for n, buffer in enumerate(self._spare) if data.nbytes <= buffer.size <= 2 * data.nbytes]
        used.append(self._spare.pop(fitting[0]) if fitting else self._context.allocate(data.nbytes))
        with driver_errors("uploading an input"):
            await_all([self._context.upload(self._context.transfers, used[-1], data)])
        return array_on(self._context, used[-1], data.shape, data.dtype)

    def mark(self) -> Event:
        """The end of the work that is queued so far."""
        with driver_errors("running the model"):
            marker = self._context.mark()
            self._context.queue.flush()
        return marker

    def finish(self, marker: Event, used: list[Buffer]) -> None:
        """Wait for one call and not for those behind it. Download its results before the next upload."""
        self._context.check()
        with driver_errors("running the model"):
            marker.wait()
        self._spare = used

    def download(self, array: Array) -> Data:
        return download(array, self._context.transfers)
