"""Weights on a device, where equal ones share a buffer."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from mmap import mmap
from weakref import WeakValueDictionary

import numpy as np
import xxhash

from onnxcl.graph.dtypes import Data
from onnxcl.runtime.opencl.context import Context, as_bytes
from onnxcl.runtime.opencl.driver import Buffer
from onnxcl.storage.container import aligned_bytes, evict, mapping_of


@dataclass(frozen=True)
class Weight:
    outline: Data  # its shape and type, without a second copy of its contents
    digest: str
    buffer: Buffer
    mappings: list[mmap] = field(default_factory=list)  # of the files in which it is known by its address


Weights = WeakValueDictionary[Hashable, Weight]  # by contents, so that a session's plans share them


def upload(context: Context, data: Data, digest: str | None, weights: Weights) -> Weight:
    """`data` may be any view, and is laid out only now, so that one weight at a time is in memory twice.

    A weight that was stored brings its `digest`. It never changes, so a CPU uses it in place.
    """
    mapping = mapping_of(data) if digest is None else None
    address = data.ctypes.data, data.shape, data.strides, data.dtype
    if mapping is not None and (weight := weights.get(address)) is not None:
        return weight
    source = data
    if digest is None:
        is_usable = data.flags.c_contiguous and (mapping is not None or not context.shares_memory)
        if not is_usable:
            data = aligned_bytes(data.nbytes).view(data.dtype).reshape(data.shape)
            data[...] = source
        digest = xxhash.xxh3_128_hexdigest(as_bytes(data).data)
    if (weight := weights.get(key := (data.dtype.str, digest))) is None:
        buffer = context.wrap(data) if context.can_wrap(data) else context.allocate(data.nbytes, data)
        weight = weights[key] = Weight(np.broadcast_to(np.zeros((), data.dtype), data.shape), digest, buffer)
    if mapping is not None:
        weights[address] = weight
        weight.mappings.append(mapping)
        evict(source)
    return weight
