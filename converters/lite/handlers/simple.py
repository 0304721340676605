"""TensorFlow Lite's own operations."""

import math

import numpy as np

from onnxcl.converters.handlers.slicing import Masks, has_bit
from onnxcl.converters.handlers.values import Value, translates


@translates("TFL_GELU")
def gelu(x: Value, *, approximate: int = 0) -> Value:
    if approximate:
        return x * 0.5 * (((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)).apply("Tanh") + 1)
    return x * 0.5 * ((x * math.sqrt(0.5)).apply("Erf") + 1)


@translates("TFL_RELU_N1_TO_1")
def relu_n1_to_1(x: Value) -> Value:
    return x.apply("Clip", -1, 1)


@translates("TFL_RELU_0_TO_1")
def relu_0_to_1(x: Value) -> Value:
    return x.apply("Clip", 0, 1)


@translates("TFL_L2_NORMALIZATION")
def l2_normalization(x: Value) -> Value:
    """The file has lost the model's own epsilon, and the interpreter has this one."""
    return x / x.apply("ReduceL2", [-1]).apply("Max", 1e-6)


@translates("TFL_EMBEDDING_LOOKUP")
def embedding_lookup(indices: Value, table: Value) -> Value:
    return table.apply("Gather", indices)


@translates("TFL_DYNAMIC_UPDATE_SLICE")
def dynamic_update_slice(x: Value, update: Value, starts: Value) -> Value:
    """Each place reads the update or keeps its value, so that no size depends on the starts, which are clamped."""
    is_inside = x.constant(True, bool)
    for axis, (size, length) in enumerate(zip(x.shape, update.shape, strict=True)):
        if size is not None and size == length:
            continue
        whole, part = x.size(axis), update.size(axis)
        start = starts.cast(np.int64).entry(axis).at_least(0).at_most(whole - part)
        places = whole.count_up() - start
        is_within = (places >= 0) & (places < part)
        if not length:  # an empty update has nothing to read
            update = update.apply("Pad", [0, 1], None, [axis])
        update = update.apply("Gather", is_within.where(places, 0), axis=axis)
        is_inside &= is_within.reshape(whole, *[1] * (x.rank - axis - 1))
    return is_inside.where(update, x)


@translates("TFL_STRIDED_SLICE")
def slice_by_lengths(x: Value, begin: Value, lengths: Value, strides: Value, *, masks: Masks) -> Value:
    """The form with `offset`, in which each end counts from its beginning once that is inside the axis."""
    steps = strides.required("strides")
    if masks.end_mask or masks.ellipsis_mask or masks.new_axis_mask or (steps < 0).any():
        raise ValueError("with `offset`, it can have no open end, ellipsis, new axis or negative stride")
    axes, sizes = list(range(len(steps))), x.sizes(0, len(steps))
    is_open = x.constant([has_bit(masks.begin_mask, axis) for axis in axes], bool)
    is_shrunk = [has_bit(masks.shrink_axis_mask, axis) for axis in axes]
    start = begin.cast(np.int64)
    start = is_open.where(sizes * 0, (start < 0).where(start + sizes, start).at_least(0).at_most(sizes))
    end = x.constant(is_shrunk, bool).where(start + 1, start + lengths.cast(np.int64))
    y = x.apply("Slice", start, end, axes, steps.tolist())
    return y.squeeze(*np.flatnonzero(is_shrunk)) if any(is_shrunk) else y
