"""Rounding floats to the steps of a quantised type, as training for quantisation does.

A rounding error before the rounding becomes a whole step after it, so these follow TensorFlow's order of arithmetic.
ONNX's QuantizeLinear would take ties to the other side, and has neither narrow ranges nor other numbers of bits.
"""

import numpy as np

from onnxcl.converters.handlers.values import Value, translates


@translates("FakeQuantWithMinMaxArgs")
def fake_quant_args(x: Value, *, min: float = -6, max: float = 6, num_bits: int = 8, narrow_range: int = 0) -> Value:
    return _fake_quant(x, x.constant(min, x.dtype), x.constant(max, x.dtype), num_bits, narrow_range, divides=False)


@translates("FakeQuantWithMinMaxVars")
def fake_quant_vars(x: Value, low: Value, high: Value, *, num_bits: int = 8, narrow_range: int = 0) -> Value:
    return _fake_quant(x, low, high, num_bits, narrow_range, divides=True)


@translates("FakeQuantWithMinMaxVarsPerChannel")
def fake_quant_per_channel(x: Value, low: Value, high: Value, *, num_bits: int = 8, narrow_range: int = 0) -> Value:
    return _fake_quant(x, low, high, num_bits, narrow_range, divides=False)


def _fake_quant(x: Value, low: Value, high: Value, bits: int, first: int, *, divides: bool) -> Value:
    """The range is nudged so that zero is a step. One from zero to zero has not been trained, and gives zeros."""
    last, is_trained = 2**bits - 1, ~(low.equal(0) & high.equal(0))
    extent = is_trained.where(high - low, 1)
    step, density = extent / (last - first), (last - first) / extent
    zero = ((first - low / step).apply("Clip", first, last) + 0.5).apply("Floor")
    low, high = (first - zero) * step, (last - zero) * step
    above = x.apply("Min", high).apply("Max", low) - low
    steps: Value = (above / step if divides else above * density) - (zero - first)
    return (steps + 0.5).apply("Floor") * is_trained.where(step, 0)


@translates("QuantizeAndDequantizeV3")
def quantize_and_dequantize_v3(
    x: Value,
    low: Value,
    high: Value,
    bits: Value,
    *,
    signed_input: int = 1,
    range_given: int = 1,
    narrow_range: int = 0,
    axis: int = -1,
) -> Value:
    limits = (low, high) if range_given else None
    return _symmetric(x, limits, bits, signed_input, narrow_range, axis, "HALF_TO_EVEN")


@translates("QuantizeAndDequantizeV2", "QuantizeAndDequantizeV4")
def quantize_and_dequantize(
    x: Value,
    low: Value,
    high: Value,
    *,
    signed_input: int = 1,
    num_bits: int = 8,
    range_given: int = 0,
    round_mode: str = "HALF_TO_EVEN",
    narrow_range: int = 0,
    axis: int = -1,
) -> Value:
    limits = (low, high) if range_given else None
    return _symmetric(x, limits, x.constant(num_bits), signed_input, narrow_range, axis, round_mode)


def _symmetric(
    x: Value, limits: tuple[Value, Value] | None, bits: Value, signed: int, narrow: int, axis: int, rounding: str
) -> Value:
    """Zero stays zero, and the side of the range that needs the coarser step sets it. An axis of -1 is none."""
    dtype = np.float64 if x.dtype == np.float64 else np.float32
    wide, others = x.cast(dtype), [] if axis == -1 else [other for other in range(x.rank) if other != axis]
    if limits is not None:
        low, high = (end.cast(dtype).apply("Unsqueeze", others) if others else end.cast(dtype) for end in limits)
    elif axis == -1:
        low, high = wide.apply("ReduceMin"), wide.apply("ReduceMax")
    else:
        low, high = (wide.apply(extreme, others, noop_with_empty_axes=1) for extreme in ("ReduceMin", "ReduceMax"))
    count = x.constant(2.0 ** np.arange(64), dtype).apply("Gather", bits - signed)
    first, last = narrow - count if signed else x.constant(0, dtype), count - 1
    below, above = (
        (level * end > 0).where(level / end, float(np.finfo(dtype).max)) for level, end in ((first, low), (last, high))
    )
    is_low = below < above
    density, step = is_low.where(below, above), is_low.where(low / first, high / last)
    if limits is not None:
        wide = wide.apply("Min", is_low.where(last * step, high)).apply("Max", is_low.where(low, first * step))
    steps = (wide * density).apply("Round") if rounding == "HALF_TO_EVEN" else (wide * density + 0.5).apply("Floor")
    return (steps * step).cast(x.dtype)
