"""Tensors that live on a device."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from onnxcl.errors import InputError, UnsupportedError
from onnxcl.graph.dtypes import INT32, Data, DType, element
from onnxcl.runtime.opencl.context import Context, Rows, open_context
from onnxcl.runtime.opencl.device import Device, DeviceChoice, choose_device
from onnxcl.runtime.opencl.driver import Buffer, Counted, Queue, driver_errors
from onnxcl.runtime.opencl.ledger import Lease

_UNREAD_FAULTS = 64  # calls whose flags an array may carry before they are read


class Faults:
    """The flags that one call's kernels set when an index is out of range, and what each one means."""

    def __init__(self, context: Context, messages: Sequence[str], spare: list[Buffer]) -> None:
        """A buffer that proves to be all zeros goes back to `spare`, since a new one costs a GPU's driver 50 µs."""
        self._context, self._messages, self._spare = context, messages, spare
        self._flags = np.zeros(len(messages), INT32)
        self.buffer = spare.pop() if spare else context.allocate(self._flags.nbytes, self._flags)
        self._lock, self.is_read = threading.Lock(), False

    def check(self, queue: Queue | None = None) -> None:
        with self._lock:
            if not self.is_read:
                self._context.read(self._flags, self.buffer, queue)
                self.is_read = True
                if not self._flags.any() and len(self._spare) < _UNREAD_FAULTS:
                    self._spare.append(self.buffer)
        if self._flags.any():
            raise InputError(self._messages[int(self._flags.argmax())])

    @property
    def is_clear(self) -> bool:
        return self.is_read and not self._flags.any()


class Room(NamedTuple):
    """The length that one axis has in memory. The positions beyond an array's own hold zeros."""

    axis: int
    positions: int


class Memory:
    """The buffer of one or more arrays. A cache's passes from each call's array to the next one's."""

    __slots__ = ("__weakref__", "_lease", "buffer", "context", "room", "sharers")

    def __init__(self, context: Context, buffer: Buffer, size: int, room: Room | None = None) -> None:
        """`size` is in bytes."""
        self.context, self.room = context, room
        self.buffer: Buffer | None = buffer
        self.sharers: WeakSet[Array] | None = None  # its arrays, once there have been several
        self._lease = None if isinstance(buffer, Counted) else Lease(context.ledger, size)
        context.enrol(self)

    def _release(self) -> None:
        self.buffer = self._lease = None


class Array:
    """A tensor on a device, made by `to_device` or by `InferenceSession.execute`. It may still be being computed."""

    _was_donated = False

    def __init__(self, memory: Memory, shape: tuple[int, ...], dtype: DType, faults: Sequence[Faults] = ()) -> None:
        self.shape, self.dtype = shape, dtype
        self.device: Device = memory.context.device
        self._context, self._faults = memory.context, faults
        self._memory: Memory | None = memory

    def numpy(self) -> Data:
        """A copy on the host, once the array is ready."""
        return download(self, self._context.queue)

    def wait(self) -> Array:
        """Return when the array is ready. An index that was out of range on the way to it is reported here."""
        pending = self._faults
        check_alive(self).context.check()
        with driver_errors("waiting for a result"):
            for faults in pending:  # first, so that reading them costs no wait of its own
                faults.check()
            self._context.queue.finish()
        return self

    def free(self) -> None:
        """Give the memory back now. Work that is already queued still completes."""
        if self._memory is not None and self._memory.sharers is not None:
            self._memory.sharers.discard(self)
        self._memory, self._faults = None, ()

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Data:
        if copy is False:
            raise ValueError("An onnxcl.Array is on a device, so it cannot become a NumPy array without a copy.")
        return np.asarray(self.numpy(), dtype)

    def __repr__(self) -> str:
        return f"Array(shape={self.shape}, dtype={self.dtype}, device={self.device.name!r})"


def array_on(
    context: Context, buffer: Buffer, shape: tuple[int, ...], dtype: DType, faults: Sequence[Faults] = ()
) -> Array:
    return Array(Memory(context, buffer, math.prod(shape) * dtype.itemsize), shape, dtype, faults)


def check_alive(array: Array) -> Memory:
    if (memory := array._memory) is not None and memory.buffer is not None:
        return memory
    array._context.check()
    if array._was_donated:
        raise InputError("This array was donated to a call, which has overwritten it. Use that call's result instead.")
    raise InputError("This array was freed. Keep it until its last use, or make it again with to_device.")


def buffer_of(array: Array) -> Buffer:
    """With the elements side by side, so the array gives up any room to grow."""
    memory = check_alive(array)
    memory.context.check()
    if memory.room is not None and memory.room.positions != array.shape[memory.room.axis]:
        if memory.sharers is not None:
            memory.sharers.discard(array)
        memory = array._memory = _moved(array, Room(memory.room.axis, array.shape[memory.room.axis]))
    assert memory.buffer is not None
    return memory.buffer


def surrender(array: Array, room: Room) -> Memory:
    """Memory that holds the array, has that `room`, and may be overwritten: its own if possible, which ends it."""
    memory = check_alive(array)
    if memory.sharers is not None and len(memory.sharers) > 1:
        return _moved(array, room)
    if memory.room is None and array.shape[room.axis] == room.positions:
        memory.room = room
    elif memory.room != room:
        memory = _moved(array, room)
    array._memory, array._was_donated, memory.sharers = None, True, None
    return memory


def _moved(array: Array, room: Room) -> Memory:
    if (old := check_alive(array).room) is not None and old.axis != room.axis:
        buffer_of(array)
    (axis, positions), context, shape, memory = room, array._context, array.shape, check_alive(array)
    assert memory.buffer is not None
    rows, stride = math.prod(shape[:axis]), math.prod(shape[axis + 1 :]) * array.dtype.itemsize
    before = memory.room.positions if memory.room and memory.room.axis == axis else shape[axis]
    buffer = context.allocate(size := rows * positions * stride)
    with driver_errors("moving a tensor"):
        if positions > shape[axis]:
            context.clear(buffer)
        if rows * shape[axis] * stride:
            origin = Rows(memory.buffer, 0, before * stride)
            context.copy_rows(Rows(buffer, 0, positions * stride), origin, rows, shape[axis] * stride)
    return Memory(context, buffer, size, room)


def download(array: Array, queue: Queue) -> Data:
    """On any queue but the device's main one, the array must be ready."""
    memory, context = array._memory, array._context
    pending, buffer, result = array._faults, buffer_of(array), np.empty(array.shape, array.dtype)
    with driver_errors("reading a result"):
        if array._memory is not memory and queue is not context.queue:
            context.queue.finish()  # it has only now given up its room
        context.read(result, buffer, queue)
        for faults in pending:
            faults.check(queue)
    return result


def inherited_faults(arrays: Iterable[Any]) -> list[Faults]:
    """The flags that must be clear for whatever is computed from `arrays` to be right."""
    lists = {id(x._faults): x._faults for x in arrays if isinstance(x, Array)}  # one call's results share theirs
    found = dict.fromkeys(faults for some in lists.values() for faults in some if not faults.is_clear)
    if len(found) < _UNREAD_FAULTS:
        return list(found)
    for faults in found:
        faults.check()
    return []


def reshaped(x: Array, shape: tuple[int, ...]) -> Array:
    """Another array on the same buffer."""
    if shape != x.shape:
        buffer_of(x)
        check_alive(x).room = None  # it is full, and its axis may not be one of the new shape
    other = Array(memory := check_alive(x), shape, x.dtype, x._faults)
    memory.sharers = memory.sharers or WeakSet([x])
    memory.sharers.add(other)
    return other


def sliced(x: Array, axis: int, start: int, size: int) -> Array:
    result = _resized([x], axis, size)
    _copy(x, start, result, 0, axis, size)
    return result


def joined(parts: Sequence[Array], axis: int) -> Array:
    """The parts, which have one type and differ in size only along `axis`, end to end."""
    result, start = _resized(parts, axis, sum(x.shape[axis] for x in parts)), 0
    for x in parts:
        _copy(x, 0, result, start, axis, x.shape[axis])
        start += x.shape[axis]
    return result


def _resized(sources: Sequence[Array], axis: int, size: int) -> Array:
    x = sources[0]
    shape = (*x.shape[:axis], size, *x.shape[axis + 1 :])
    buffer = x._context.allocate(math.prod(shape) * x.dtype.itemsize)
    return array_on(x._context, buffer, shape, x.dtype, inherited_faults(sources))


def _copy(source: Array, start: int, target: Array, place: int, axis: int, size: int) -> None:
    """`size` positions along `axis`: a rectangle of bytes, with a row for each position on the axes before it."""
    rows, stride = math.prod(source.shape[:axis]), math.prod(source.shape[axis + 1 :]) * source.dtype.itemsize
    if not rows * size * stride:
        return
    to = Rows(buffer_of(target), place * stride, target.shape[axis] * stride)
    origin = Rows(buffer_of(source), start * stride, source.shape[axis] * stride)
    with driver_errors("copying a tensor"):
        source._context.copy_rows(to, origin, rows, size * stride)


def plain(array: ArrayLike) -> Data:
    """In row-major order and the host's byte order, as a kernel expects."""
    array = np.asarray(array)
    return np.asarray(array, array.dtype.newbyteorder("=") if not array.dtype.isnative else None, order="C")


def to_device(array: ArrayLike, device: DeviceChoice = None) -> Array:
    """Copy an array to a device."""
    target = open_context(choose_device(device))
    try:
        element((data := plain(array)).dtype)
    except UnsupportedError as error:
        raise InputError(f"This array cannot go to a device: {error}. Pass it to the session as it is.") from None
    except ValueError as error:
        raise InputError(f"This is not an array: {error}") from None
    return array_on(target, target.allocate(data.nbytes, data), data.shape, data.dtype)
