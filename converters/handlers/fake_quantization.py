"""Rounding floats to the steps of a quantised type, as training for quantisation does.

A rounding error before the rounding becomes a whole step after it, so these follow TensorFlow's order of arithmetic.
ONNX's QuantizeLinear would take ties to the other side, and has neither narrow ranges nor other numbers of bits.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from onnxcl.converters.handlers.values import Value, translates


@translates("FakeQuantWithMinMaxArgs")
def fake_quant_args(x: Value, *, min: float = -6, max: float = 6, num_bits: int = 8, narrow_range: int = 0) -> Value:
    low, high = x.constant(min, x.dtype), x.constant(max, x.dtype)
    return _fake_quant(x, low, high, num_bits=num_bits, narrow_range=narrow_range)


@translates("FakeQuantWithMinMaxVarsPerChannel")
def _fake_quant(
    x: Value, low: Value, high: Value, *, num_bits: int = 8, narrow_range: int = 0, divides: bool = False
) -> Value:
    """The range is nudged so that zero is a step. One from zero to zero has not been trained, and gives zeros."""
    first, last = narrow_range, 2**num_bits - 1
    is_trained = ~(low.equal(0) & high.equal(0))
    extent = is_trained.where(high - low, 1)
    step, density = extent / (last - first), (last - first) / extent
    zero = ((first - low / step).apply("Clip", first, last) + 0.5).apply("Floor")
    low, high = (first - zero) * step, (last - zero) * step
    above = x.apply("Min", high).apply("Max", low) - low
    steps: Value = (above / step if divides else above * density) - (zero - first)
    return (steps + 0.5).apply("Floor") * is_trained.where(step, 0)


translates("FakeQuantWithMinMaxVars")(partial(_fake_quant, divides=True))


class _Quantizer(NamedTuple):
    signed_input: int = 1
    narrow_range: int = 0
    axis: int = -1  # which stands for none
    round_mode: str = "HALF_TO_EVEN"


@translates("QuantizeAndDequantizeV2", "QuantizeAndDequantizeV4")
def symmetric_with_fixed_bits(
    x: Value, low: Value, high: Value, *, quantizer: _Quantizer, num_bits: int = 8, range_given: int = 0
) -> Value:
    return symmetric(x, low, high, x.constant(num_bits), quantizer=quantizer, range_given=range_given)


@translates("QuantizeAndDequantizeV3")
def symmetric(x: Value, low: Value, high: Value, bits: Value, *, quantizer: _Quantizer, range_given: int = 1) -> Value:
    """Zero stays zero, and the side of the range that needs the coarser step sets it."""
    signed, narrow, axis, rounding = quantizer
    dtype = np.float64 if x.dtype == np.float64 else np.float32
    wide = x.cast(dtype)
    others = [] if axis == -1 else [other for other in range(x.rank) if other != axis]
    if range_given:
        low, high = (end.cast(dtype).unsqueeze(*others) if others else end.cast(dtype) for end in (low, high))
    elif axis == -1:
        low, high = wide.apply("ReduceMin"), wide.apply("ReduceMax")
    else:
        low, high = (wide.apply(extreme, others, noop_with_empty_axes=1) for extreme in ("ReduceMin", "ReduceMax"))
    count = x.constant(2.0 ** np.arange(64), dtype).apply("Gather", bits - signed)
    first = narrow - count if signed else x.constant(0, dtype)
    last = count - 1
    below, above = (
        (level * end > 0).where(level / end, float(np.finfo(dtype).max)) for level, end in ((first, low), (last, high))
    )
    is_low = below < above
    density, step = is_low.where(below, above), is_low.where(low / first, high / last)
    if range_given:
        wide = wide.apply("Min", is_low.where(last * step, high)).apply("Max", is_low.where(low, first * step))
    steps = (wide * density).apply("Round") if rounding == "HALF_TO_EVEN" else (wide * density + 0.5).apply("Floor")
    return (steps * step).cast(x.dtype)
