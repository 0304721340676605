"""TensorFlow Lite's operators in terms of plainer ones, or of TensorFlow's, whose translations then serve them too."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from onnxcl.converters.lite.graph import RECURRENT, Graph, Operator, Tensor
from onnxcl.converters.lite.loops import find_arrays

_TENSORFLOW_NAMES = {
    "BROADCAST_ARGS": "BroadcastArgs",
    "BUCKETIZE": "Bucketize",
    "FAKE_QUANT": "FakeQuantWithMinMaxArgs",
    "IMAG": "Imag",
    "REAL": "Real",
}
_CLAMPS = ("RELU", "RELU6", "RELU_N1_TO_1")


def respell(graph: Graph) -> None:
    """Quantisation must have been spelt out."""
    for operator in graph.operators:
        if operator.kind == "WHILE":
            find_arrays(operator)
        for body in operator.bodies:
            respell(body)
    graph.operators = [part for operator in graph.operators for part in _respelt(operator)]


def _respelt(operator: Operator) -> list[Operator]:
    if operator.is_custom or operator.kind in RECURRENT:
        return [operator]
    activation = _split_activation(operator)
    operator.kind = _TENSORFLOW_NAMES.get(operator.kind, operator.kind)
    parts = _RULES[operator.kind](operator) if operator.kind in _RULES else [operator]
    return parts + activation


def _split_activation(operator: Operator) -> list[Operator]:
    """The kernels only clamp, so they ignore TANH and SIGN_BIT. The exception is the hybrid FULLY_CONNECTED.

    CONCATENATION does not even clamp: only XNNPACK takes it with an activation, and ignores that.
    """
    kind = operator.options.get("fused_activation_function", "NONE")
    if kind == "NONE":
        return []
    operator.options["fused_activation_function"] = "NONE"
    if operator.kind == "CONCATENATION" or (kind not in _CLAMPS and operator.kind != "FULLY_CONNECTED"):
        return []
    if kind != "SIGN_BIT":
        return [_append(operator, kind)]
    cast = _append(operator, "CAST")
    comparison = _append(operator, "LESS")
    comparison.inputs.append(_constant(0, np.float32))
    comparison.outputs[0].dtype = np.dtype(bool)
    return [comparison, cast]


def _fully_connected(operator: Operator) -> list[Operator]:
    """Unless it keeps them, the axes of the data mean nothing: it is cut into rows as long as the weights'."""
    data, weights, *_ = operator.operands
    length = (weights.shape or [-1])[-1]
    is_matrix = data.shape is not None and len(data.shape) == 2 and (length < 0 or data.shape[1] == length)
    if operator.options["keep_num_dims"] or is_matrix or length < 0:
        return [operator]
    rows = (operator.outputs[0].shape or [-1])[0]
    return [_prepend(operator, 0, "RESHAPE", _constant([-1, length], np.int32), shape=[rows, length]), operator]


def _depthwise_convolution(operator: Operator) -> list[Operator]:
    """The interpreter ignores the file's multiplier, which some converters leave out."""
    channels, results = ((x.shape or [-1])[-1] for x in operator.operands[:2])
    if channels > 0 and results > 0:
        operator.options["depth_multiplier"] = results // channels
    return [operator]


def _l2_pool(operator: Operator) -> list[Operator]:
    operator.kind = "AVERAGE_POOL_2D"
    return [_prepend(operator, 0, "SQUARE"), operator, _append(operator, "SQRT")]


def _softmax(operator: Operator) -> list[Operator]:
    """tf2onnx would multiply the result by beta."""
    beta, operator.options["beta"] = operator.options["beta"], 1.0
    if beta == 1:
        return [operator]
    scaling = _prepend(operator, 0, "MUL", _constant(beta, operator.operands[0].dtype))
    return [scaling, operator]


def _strided_slice(operator: Operator) -> list[Operator]:
    """TensorFlow's has no `offset`, so a handler takes that form."""
    if not operator.options.pop("offset", False):
        operator.kind = "StridedSlice"
    return [operator]


def _reverse_sequence(operator: Operator) -> list[Operator]:
    """The interpreter takes a negative length for 0."""
    return [_prepend(operator, 1, "MAXIMUM", _constant(0, operator.operands[1].dtype)), operator]


_RULES: dict[str, Callable[[Operator], list[Operator]]] = {
    "DEPTHWISE_CONV_2D": _depthwise_convolution,
    "FULLY_CONNECTED": _fully_connected,
    "L2_POOL_2D": _l2_pool,
    "REVERSE_SEQUENCE": _reverse_sequence,
    "SOFTMAX": _softmax,
    "STRIDED_SLICE": _strided_slice,
}


def _prepend(operator: Operator, place: int, kind: str, *others: Tensor, shape: list[int] | None = None) -> Operator:
    """A new operator, through which one of the operands now passes."""
    source = operator.operands[place]
    result = Tensor(operator.outputs[0].name, source.dtype, shape or source.shape)
    operator.inputs[place] = result
    options = {"fused_activation_function": "NONE"} if kind == "MUL" else {}
    return Operator(kind, [source, *others], [result], options, operator.index)


def _append(operator: Operator, kind: str) -> Operator:
    """A new operator, through which the result now passes."""
    (result,) = operator.outputs
    operator.outputs = [replace(result)]
    return Operator(kind, [*operator.outputs], [result], {}, operator.index)


def _constant(contents: Any, dtype: Any) -> Tensor:
    value = np.asarray(contents, dtype)
    return Tensor("constant", value.dtype, list(value.shape), value=value)
