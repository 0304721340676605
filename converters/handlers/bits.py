"""Shifts, and changes of type."""

from typing import Any

import numpy as np
from onnx import TensorProto, helper

from onnxcl.converters.handlers.values import Value, translates

MANTISSAS = {"bfloat16": 7, "float16": 10, "float32": 23, "float64": 52}


@translates("LeftShift")
def left_shift(x: Value, count: Value) -> Value:
    return _shifted(x, count, "LEFT")


@translates("RightShift")
def right_shift(x: Value, count: Value) -> Value:
    """ONNX shifts zeros in, so a negative number is inverted before and after."""
    if x.dtype.kind == "u":
        return _shifted(x, count, "RIGHT")
    sign = -(x < 0).cast(x.dtype)
    return _shifted(x.apply("BitwiseXor", sign), count, "RIGHT").apply("BitwiseXor", sign)


def _shifted(x: Value, count: Value, direction: str) -> Value:
    """ONNX shifts only unsigned integers. TensorFlow limits the count to what the type can move."""
    most = 8 * x.dtype.itemsize - 1
    known = count.known
    count = count.apply("Clip", 0, most) if known is None else count.constant(known.clip(0, most), count.dtype)
    unsigned = np.uint64 if x.dtype.itemsize == 8 else np.uint32
    return x.cast(unsigned).apply("BitShift", count.cast(unsigned), direction=direction).cast(x.dtype)


@translates("Cast")
def cast(x: Value, *, to: int, Truncate: bool = False) -> None:
    given, wanted = (MANTISSAS.get(dtype.name) for dtype in (x.dtype, helper.tensor_dtype_to_np_dtype(to)))
    if Truncate and given and wanted and wanted < given:
        raise ValueError("ONNX rounds to the nearest float, so it has no Truncate=True")


@translates("AsString")
def as_string(x: Value, *, width: int = -1, fill: str = "") -> None:
    """ONNX leaves the spelling to the runtime, and runtimes agree only on plain integers."""
    if not x.is_integer or width > 0 or fill:
        raise ValueError("only integers without a width or a fill can become text, so format others after the model")


@translates("Bitcast")
def bitcast(x: Value, *, type: int) -> Value:
    """This opset cannot show a float's bits, but for the sign, with which Keras's argmax tells -0 from 0."""
    dtype = helper.tensor_dtype_to_np_dtype(type)
    if dtype == x.dtype:
        return x
    if dtype.kind in "iu" and x.is_integer:
        return _regrouped(x, dtype)
    if x.dtype == np.float32 and type == TensorProto.INT32 and _keeps_only_sign(x.graph, x.scope):
        return has_sign_bit(x).cast(dtype) * np.iinfo(dtype).min
    raise ValueError("ONNX cannot reinterpret the bits of a float")


def _regrouped(x: Value, dtype: np.dtype[Any]) -> Value:
    """The parts of the longer integer lie along a last axis, the lowest first."""
    short, long = sorted((x.dtype.itemsize, dtype.itemsize))
    if short == long:
        return x.cast(dtype)
    places = x.constant(range(0, 8 * long, 8 * short), f"u{long}")
    if dtype.itemsize == short:
        return x.cast(places.dtype).unsqueeze(-1).apply("BitShift", places, direction="RIGHT").cast(dtype)
    parts = x.cast(f"u{short}").cast(places.dtype).apply("BitShift", places, direction="LEFT")
    first, *rest = parts.cast(dtype).split(long // short, axis=-1)
    return sum(rest, first).squeeze(-1)


def _keeps_only_sign(graph: Any, name: str) -> bool:
    def masks_sign(user: Any) -> bool:
        masks = [mask.get_tensor_value() for mask in user.inputs if mask.is_const()]
        return bool(user.type == "BitwiseAnd" and masks == [np.iinfo(np.int32).min])

    (result,) = graph.get_node_by_name(name).output
    return result not in graph.outputs and all(map(masks_sign, graph.find_output_consumers(result)))


def has_sign_bit(x: Value) -> Value:
    """Whether a float is negative or -0. The sign of a zero shows only in a division by it."""
    return x < -1 / x
