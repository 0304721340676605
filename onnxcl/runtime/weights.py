"""Weights on a device, where equal ones share a buffer."""

import hashlib
from dataclasses import dataclass
from weakref import WeakValueDictionary

import numpy as np

from onnxcl.graph.dtypes import Data
from onnxcl.runtime.opencl.context import Context, as_bytes
from onnxcl.runtime.opencl.driver import Buffer


@dataclass(frozen=True)
class Weight:
    outline: Data  # its shape and type, without a second copy of its contents
    digest: str
    buffer: Buffer


Weights = WeakValueDictionary[tuple[str, str], Weight]  # by contents, so that a session's plans share them


def upload(context: Context, data: Data, digest: str | None, weights: Weights) -> Weight:
    """A weight that was stored brings its `digest`. It never changes, so a CPU uses it in place."""
    key = data.dtype.str, digest or hashlib.sha256(as_bytes(data).data).hexdigest()
    weight = weights.get(key)
    if weight is None:
        in_place = digest is not None and context.can_wrap(data)
        buffer = context.wrap(data) if in_place else context.allocate(data.nbytes, data)
        weight = weights[key] = Weight(np.broadcast_to(np.zeros((), data.dtype), data.shape), key[1], buffer)
    return weight
