"""ONNX's operators as PyTorch calls, with the fused ones that a person would write.

Inputs are positional and attributes are keywords. A form that is not here raises `Unavailable`.
"""

import math
from collections.abc import Callable, Sequence

import onnx
import torch
from torch import Tensor
from torch.nn import functional

from onnxcl.bench.contestant import Unavailable

Sizes = Sequence[int]

# The inputs after the first that PyTorch takes as plain numbers, by the keywords that they become.
STATIC_INPUTS = {
    "Clip": ("min", "max"),
    "Expand": ("shape",),
    "Pad": ("pads", "value"),
    "ReduceMean": ("axes",),
    "Reshape": ("shape",),
    "Slice": ("starts", "ends", "axes", "steps"),
    "Unsqueeze": ("axes",),
}
_TYPES: dict[int, torch.dtype] = {
    onnx.TensorProto.BOOL: torch.bool,
    onnx.TensorProto.FLOAT: torch.float32,
    onnx.TensorProto.INT32: torch.int32,
    onnx.TensorProto.INT64: torch.int64,
}


def _require(condition: object, what: str) -> None:
    if not condition:
        raise Unavailable(f"the translation to PyTorch lacks {what}")


def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    strides: Sizes = (1, 1),
    pads: Sizes = (0, 0, 0, 0),
    dilations: Sizes = (1, 1),
    group: int = 1,
    kernel_shape: Sizes = (),
    auto_pad: str = "NOTSET",
    crop: bool = False,
) -> Tensor:
    """PyTorch pads both ends alike. For more at the far end, either copy the input, or pad too much and `crop`."""
    _require(x.ndim == 4 and auto_pad in ("NOTSET", "VALID"), "a Conv that is not 2-D with explicit pads")
    before, after = pads[:2], pads[2:]
    if list(before) == list(after):
        return functional.conv2d(x, weight, bias, strides, before, dilations, group)
    if not crop:
        padded = functional.pad(x, (before[1], after[1], before[0], after[0]))
        return functional.conv2d(padded, weight, bias, strides, 0, dilations, group)
    padding, kept = [], []
    for axis, stride in enumerate(strides):
        span = (weight.shape[2 + axis] - 1) * dilations[axis] + 1
        size = (x.shape[2 + axis] + before[axis] + after[axis] - span) // stride + 1
        # Whole strides, so that the windows stay where they were.
        skipped = max(math.ceil((after[axis] - before[axis]) / stride), 0)
        padding.append(before[axis] + skipped * stride)
        kept.append(slice(skipped, skipped + size))
    return functional.conv2d(x, weight, bias, strides, padding, dilations, group)[:, :, kept[0], kept[1]]


def max_pool(
    x: Tensor,
    *,
    kernel_shape: Sizes,
    strides: Sizes = (1, 1),
    pads: Sizes = (0, 0, 0, 0),
    dilations: Sizes = (1, 1),
    ceil_mode: int = 0,
    auto_pad: str = "NOTSET",
    storage_order: int = 0,
) -> Tensor:
    _require(x.ndim == 4 and auto_pad in ("NOTSET", "VALID"), "a MaxPool that is not 2-D with explicit pads")
    if pool_can_pad(pads, kernel_shape):
        return functional.max_pool2d(x, kernel_shape, strides, pads[:2], dilations, bool(ceil_mode))
    _require(not ceil_mode, "a MaxPool with uneven pads and ceil_mode")
    padded = functional.pad(x, (pads[1], pads[3], pads[0], pads[2]), value=-math.inf)
    return functional.max_pool2d(padded, kernel_shape, strides, 0, dilations)


def pool_can_pad(pads: Sizes, kernel_shape: Sizes) -> bool:
    return all(pads[axis] == pads[axis + 2] <= size // 2 for axis, size in enumerate(kernel_shape))


def pad(x: Tensor, *, pads: Sizes, value: float = 0.0, mode: str = "constant") -> Tensor:
    _require(mode == "constant", f"a Pad in {mode} mode")
    return functional.pad(x, [pads[axis + end] for axis in reversed(range(x.ndim)) for end in (0, x.ndim)], value=value)


def reshape(x: Tensor, *, shape: Sizes, allowzero: int = 0) -> Tensor:
    return x.reshape([size if size or allowzero else x.shape[axis] for axis, size in enumerate(shape)])


def unsqueeze(x: Tensor, *, axes: Sizes) -> Tensor:
    rank = x.ndim + len(axes)
    for axis in sorted(axis % rank for axis in axes):
        x = x.unsqueeze(axis)
    return x


def slice_(x: Tensor, *, starts: Sizes, ends: Sizes, axes: Sizes = (), steps: Sizes = ()) -> Tensor:
    _require(all(step > 0 for step in steps), "a Slice that runs backwards")
    index = [slice(None)] * x.ndim
    for number, axis in enumerate(axes or range(len(starts))):
        index[axis] = slice(starts[number], min(ends[number], x.shape[axis]), steps[number] if steps else 1)
    return x[tuple(index)]


def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return x[(*[slice(None)] * (axis % x.ndim), indices.long())]


def reduce_mean(x: Tensor, *, axes: Sizes = (), keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
    _require(axes or not noop_with_empty_axes, "a ReduceMean over no axes")
    return x.mean(list(axes or range(x.ndim)), keepdim=bool(keepdims))


def cast(x: Tensor, *, to: int, saturate: int = 1, floats: torch.dtype = torch.float32) -> Tensor:
    _require(to in _TYPES, f"a Cast to {onnx.TensorProto.DataType.Name(to)}")
    return x.to(floats if to == onnx.TensorProto.FLOAT else _TYPES[to], copy=True)


def divide(a: Tensor, b: Tensor) -> Tensor:
    return torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc")


def clip(x: Tensor, *, min: float | None = None, max: float | None = None, inplace: bool = False) -> Tensor:
    _require(min is not None or max is not None, "a Clip without bounds")
    return x.clamp_(min, max) if inplace else x.clamp(min, max)


def layer_normalization(
    x: Tensor, scale: Tensor, bias: Tensor | None = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    return functional.layer_norm(x, x.shape[axis:], scale, bias, epsilon)


def channel_norm(x: Tensor, scale: Tensor, bias: Tensor, *, axis: int, epsilon: float) -> Tensor:
    """Layer normalization over one axis, which need not be the last."""
    return functional.layer_norm(x.movedim(axis, -1), scale.shape, scale, bias, epsilon).movedim(-1, axis)


def attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, *, scale: float) -> Tensor:
    return functional.scaled_dot_product_attention(query, key, value, mask, scale=scale)


OPERATORS: dict[str, Callable[..., Tensor]] = {
    "Add": lambda a, b, *, inplace=False: a.add_(b) if inplace else a + b,
    "Cast": cast,
    "Clip": clip,
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Conv": conv,
    "Div": divide,
    "Erf": lambda x: x.erf(),
    "Expand": lambda x, *, shape: x.expand(torch.broadcast_shapes(x.shape, shape)),
    "Gather": gather,
    "LayerNormalization": layer_normalization,
    "MatMul": lambda a, b: a @ b,
    "Max": lambda a, b: torch.maximum(a, b),
    "MaxPool": max_pool,
    "Mul": lambda a, b: a * b,
    "Neg": lambda x: -x,
    "Pad": pad,
    "Reciprocal": lambda x: x.reciprocal(),
    "ReduceMean": reduce_mean,
    "Relu": lambda x, *, inplace=False: functional.relu(x, inplace),
    "Reshape": reshape,
    "Sigmoid": lambda x: x.sigmoid(),
    "Slice": slice_,
    "Softmax": lambda x, *, axis=-1: x.softmax(axis),
    "Sqrt": lambda x: x.sqrt(),
    "Sub": lambda a, b: a - b,
    "Tanh": lambda x: x.tanh(),
    "Transpose": lambda x, *, perm=(): x.permute(list(perm or reversed(range(x.ndim)))),
    "Unsqueeze": unsqueeze,
}
# Made only by the rewrites. In lower case, so that no operator of ONNX's is mistaken for one.
FUSED: dict[str, Callable[..., Tensor]] = {
    "attention": attention,
    "channel_norm": channel_norm,
    "embedding": lambda table, indices: functional.embedding(indices, table),
    "gelu": lambda x: functional.gelu(x),
    "linear": lambda x, weight, bias=None: functional.linear(x, weight, bias),
    "silu": lambda x, *, inplace=False: functional.silu(x, inplace),
}
