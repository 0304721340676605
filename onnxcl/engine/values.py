"""The values that pass between stages: tensors on the host or the device, lists of them, and None."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from onnxcl.errors import InputError, ModelError
from onnxcl.graph.dtypes import ELEMENTS
from onnxcl.graph.node import SMALL
from onnxcl.runtime.array import Array, joined, reshaped, sliced, to_device
from onnxcl.runtime.opencl.device import Device

MOST_PIECES = 2**20
_TINY = 2**14  # bytes: less than the host could copy while it asks the device to


def on_host(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(on_host, value))
    return value.numpy() if isinstance(value, Array) else value


def on_device(value: Any, device: Device) -> Any:
    """Whatever of `value` a device can hold."""
    if isinstance(value, list):
        return [on_device(x, device) for x in value]
    return to_device(value, device) if _fits_device(value) else value


def for_reuse(value: Any, device: Device) -> Any:
    """Uploaded once for many iterations. A small tensor may decide shapes, so it is more use on the host."""
    return on_device(value, device) if isinstance(value, np.ndarray) and value.size > SMALL else value


def detached(value: Any) -> Any:
    """Equal to `value`, but the caller may change or free it."""
    if isinstance(value, list):
        return list(map(detached, value))
    if isinstance(value, Array):
        return reshaped(value, value.shape)
    return value.copy() if isinstance(value, np.ndarray) else value


def starts(length: int, size: int) -> range:
    """Of the pieces of an axis. That of an empty tensor can be of any length, at no cost so far."""
    if len(found := range(0, length, size)) > MOST_PIECES:
        raise InputError(f"it would cut a tensor into {len(found):,} pieces, and the limit is {MOST_PIECES:,}")
    return found


class Tensors:
    """Cutting and joining tensors by copies, where they are. Strings stay on the host, which counts as a fallback."""

    def __init__(self, device: Device, fall_back: Callable[[str], None]) -> None:
        self._device, self._fall_back = device, fall_back

    @staticmethod
    def axis(axis: int, rank: int) -> int:
        if not -rank <= axis < rank:
            raise ModelError(f"axis {axis} is out of range for rank {rank}")
        return axis % rank

    def split(self, x: Any, axis: int, spans: Sequence[tuple[int, int]]) -> list[Any]:
        """A piece for each start and size."""
        (x,), axis = self._together([x]), self.axis(axis, len(x.shape))
        if isinstance(x, Array):
            return [sliced(x, axis, start, size) for start, size in spans]
        return [np.ascontiguousarray(x[(slice(None),) * axis + (slice(at, at + size),)]) for at, size in spans]

    def unstack(self, x: Any, axis: int) -> list[Any]:
        axis = self.axis(axis, len(x.shape))
        pieces = self.split(x, axis, [(start, 1) for start in starts(x.shape[axis], 1)])
        return [_reshaped(piece, (*x.shape[:axis], *x.shape[axis + 1 :])) for piece in pieces]

    def rows(self, x: Array, count: int) -> list[Any]:
        """The first `count` along the first axis. Tiny ones come to the host together."""
        if math.prod(x.shape[1:]) * x.dtype.itemsize <= _TINY:
            data = x.numpy()
            return [data[number, ...] for number in range(count)]
        return [reshaped(sliced(x, 0, number, 1), x.shape[1:]) for number in range(count)]

    def concat(self, parts: Sequence[Any], axis: int) -> Any:
        parts = self._together(parts)
        axis = self.axis(axis, len(parts[0].shape))
        if len({(x.dtype, len(x.shape), x.shape[:axis], x.shape[axis + 1 :]) for x in parts}) > 1:
            raise InputError(f"tensors of {_kinds(parts)} cannot be joined along axis {axis}")
        return joined(parts, axis) if isinstance(parts[0], Array) else np.concatenate(parts, axis)

    def stack(self, parts: Sequence[Any], axis: int) -> Any:
        parts = self._together(parts)
        shape, axis = parts[0].shape, self.axis(axis, len(parts[0].shape) + 1)
        if any(x.shape != shape for x in parts):
            raise InputError(f"tensors of {_kinds(parts)} cannot be stacked")
        return self.concat([_reshaped(x, (*shape[:axis], 1, *shape[axis:])) for x in parts], axis)

    def _together(self, parts: Sequence[Any]) -> Sequence[Any]:
        """Parts that are all on the host stay there."""
        if all(isinstance(x, np.ndarray) for x in parts) and _fits_device(parts[0]):
            return parts
        return [self._placed(x) for x in parts]

    def _placed(self, x: Any) -> Any:
        x = on_device(x, self._device)
        if isinstance(x, np.ndarray):
            self._fall_back(f"the device cannot hold {'string' if x.dtype.kind == 'O' else x.dtype} tensors")
        elif not isinstance(x, Array):
            raise ModelError("it needs tensors, but is given a sequence or an empty optional")
        return x


def _fits_device(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.name in ELEMENTS


def _reshaped(x: Any, shape: tuple[int, ...]) -> Any:
    return reshaped(x, shape) if isinstance(x, Array) else x.reshape(shape)


def _kinds(parts: Sequence[Any]) -> str:
    return " and ".join(list(dict.fromkeys(f"{x.dtype}{list(x.shape)}" for x in parts))[:4])
