"""The LSTM of dynamic quantization: 8-bit weights, and activations that are rounded to 8 bits before each product."""

from onnxcl.errors import ModelError
from onnxcl.graph.dtypes import FLOAT32
from onnxcl.graph.tensor import Tensor, concat
from onnxcl.operators.checks import shaped
from onnxcl.operators.microsoft.schema import Bytes, Flag, Floats, Indices, contrib, ranked
from onnxcl.operators.quantization import dequantize_linear, dynamic_quantize_linear
from onnxcl.operators.recurrent import Attributes, lstm_layer


@contrib("DynamicQuantizeLSTM")
def dynamic_quantize_lstm(
    x: Floats,
    w: Bytes,
    r: Bytes,
    bias: Floats | None,
    lengths: Indices | None,
    initial_h: Floats | None,
    initial_c: Floats | None,
    peepholes: Floats | None,
    w_scale: Floats,
    w_zero: Bytes,
    r_scale: Floats,
    r_zero: Bytes,
    *,
    attributes: Attributes,
    input_forget: Flag = 0,
) -> list[Tensor]:
    """The input has one scale. The hidden state has one for each step and direction."""
    if attributes.layout or x.dtype != FLOAT32:
        raise ModelError("X must be float32, with time on its first axis")
    weights = _weights(w, w_scale, w_zero, "W"), _weights(r, r_scale, r_zero, "R")

    def fed_back(h: Tensor) -> Tensor:
        return concat([_rounded(h.slice(0, direction, 1)) for direction in range(int(h.shape[0]))], 0)

    initial = initial_h, initial_c
    return lstm_layer(_rounded(x), *weights, bias, lengths, initial, peepholes, attributes, input_forget, fed_back)


def _rounded(x: Tensor) -> Tensor:
    return dequantize_linear(*dynamic_quantize_linear(x))


def _weights(steps: Tensor, scale: Tensor, zero: Tensor, name: str) -> Tensor:
    """As LSTM has them. A scale and a zero point serve a direction, or one column of it."""
    directions, _, columns = ranked(steps, name, 3).shape
    wanted = (directions, columns)[: ranked(scale, f"{name}_scale", 1, 2).rank]
    if zero.dtype != steps.dtype:
        raise ModelError(f"{steps.dtype} values do not go with a zero point of type {zero.dtype}")
    scale, zero = (
        shaped(x, wanted, f"{name}_{role}").cast(FLOAT32).reshape((directions, *(wanted[1:] or [1]), 1))
        for x, role in [(scale, "scale"), (zero, "zero_point")]
    )
    return (steps.move_axis(1, 2).cast(FLOAT32) - zero) * scale
