"""Weights on a device, where equal ones share a buffer."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from mmap import mmap
from weakref import WeakValueDictionary

import numpy as np
import xxhash

from onnxcl.graph.dtypes import Data
from onnxcl.runtime.opencl.context import Context, as_bytes
from onnxcl.runtime.opencl.driver import Buffer
from onnxcl.storage.container import aligned_bytes, evict, mapping_of

_SLAB = 2**23  # bytes


@dataclass(frozen=True)
class Weight:
    outline: Data  # its shape and type, without a second copy of its contents
    digest: str
    buffer: Buffer
    mappings: list[mmap] = field(default_factory=list)  # of the files in which it is known by its address


Weights = WeakValueDictionary[Hashable, Weight]  # by contents, so that a session's plans share them


def upload(context: Context, data: Data, digest: str | None, weights: Weights) -> Weight:
    """`data` may be any view, and is laid out only now, a slab at a time, so that little is in memory twice.

    A weight that was stored brings its `digest`. It never changes, so a CPU uses it in place.
    """
    mapping = mapping_of(data) if digest is None else None
    address = data.ctypes.data, data.shape, data.strides, data.dtype
    if mapping is not None and (weight := weights.get(address)) is not None:
        return weight
    weight = _stored_equal(data, weights) if mapping is not None else None
    weight = weight or _by_contents(context, data, digest, weights)
    if mapping is not None:
        weights[address] = weight
        weight.mappings.append(mapping)
        evict(data)
    return weight


def _by_contents(context: Context, data: Data, digest: str | None, weights: Weights) -> Weight:
    if digest is None:
        if not data.flags.c_contiguous or (mapping_of(data) is None and context.shares_memory):
            source, data = data, aligned_bytes(data.nbytes).view(data.dtype).reshape(data.shape)
            for slab in _slabs(source):
                data[slab] = source[slab]
        digest = xxhash.xxh3_128_hexdigest(as_bytes(data).data)
    if (weight := weights.get(key := (data.dtype.str, digest))) is None:
        buffer = context.wrap(data) if context.can_wrap(data) else context.allocate(data.nbytes, data)
        weight = weights[key] = Weight(np.broadcast_to(np.zeros((), data.dtype), data.shape), digest, buffer)
    return weight


def _stored_equal(data: Data, weights: Weights) -> Weight | None:
    """A large weight that a stored plan has brought into the host's memory is recognised without being laid out."""
    if data.nbytes <= _SLAB:
        return None
    bits = data.view(f"u{data.itemsize}")
    for weight in list(weights.values()):
        is_alike = (weight.outline.shape, weight.outline.dtype) == (data.shape, data.dtype)
        if is_alike and not weight.mappings and weight.buffer.hostbuf is not None:
            theirs = np.asarray(weight.buffer.hostbuf).view(bits.dtype).reshape(data.shape)
            if (bits.flat[:64] == theirs.flat[:64]).all() and all((bits[x] == theirs[x]).all() for x in _slabs(data)):
                return weight
    return None


def _slabs(data: Data) -> Iterator[tuple[slice, ...]]:
    """Indices that go through it in the order of its memory. A file's pages leave again after each."""
    if data.nbytes <= _SLAB:
        yield (slice(None),) * data.ndim
        return
    axis = max(range(data.ndim), key=lambda axis: abs(data.strides[axis]) if data.shape[axis] > 1 else 0)
    step = max(data.shape[axis] * _SLAB // data.nbytes, 1)
    for start in range(0, data.shape[axis], step):
        yield (*[slice(None)] * axis, slice(start, start + step))
        evict(data)
