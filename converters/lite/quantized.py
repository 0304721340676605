"""Making quantisation explicit: a quantised operator becomes one on floats, between DEQUANTIZE and QUANTIZE."""

from dataclasses import replace

import numpy as np
from onnx import helper

from onnxcl.converters.lite.graph import COPY, RECURRENT, Graph, Operator, Quantization, Tensor

_FLOAT = np.dtype(np.float32)
# These take the stored integers as they are.
_RAW = {
    *(COPY, "BITCAST", "BITWISE_XOR", "CAST", "DENSIFY", "IF", "MATRIX_DIAG", "NEG", "RANK", "RIGHT_SHIFT"),
    *("SCATTER_ND", "SHAPE", "WHERE", "WHILE"),
}
# These never rescale, even where the file gives their tensors different scales.
_REARRANGING = {
    *("EXPAND_DIMS", "GATHER", "PACK", "RESHAPE", "SLICE", "SPLIT", "SPLIT_V", "SQUEEZE", "STRIDED_SLICE", "TILE"),
    *("TRANSPOSE", "UNPACK"),
}
_KEEPING_SCALE = _REARRANGING | {
    *("AVERAGE_POOL_2D", "BATCH_TO_SPACE_ND", "BROADCAST_TO", "DEPTH_TO_SPACE", "DYNAMIC_UPDATE_SLICE", "FILL"),
    *("GATHER_ND", "MAX_POOL_2D", "MAXIMUM", "MINIMUM", "MIRROR_PAD", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"),
    *("REVERSE_V2", "SELECT", "SELECT_V2", "SPACE_TO_DEPTH", "TOPK_V2"),
}
# Where the data, the weights and the bias are among the operands.
_PRODUCTS = {
    "CONV_2D": (0, 1, 2),
    "DEPTHWISE_CONV_2D": (0, 1, 2),
    "FULLY_CONNECTED": (0, 1, 2),
    "TRANSPOSE_CONV": (2, 1, 3),
}


def spell_out_quantization(graph: Graph) -> None:
    operators: list[Operator] = []
    floats: dict[tuple[Tensor, Quantization], Tensor] = {}

    def dequantized(tensor: Tensor, quantization: Quantization, *, fold: bool) -> Tensor:
        if tensor.value is not None and (fold or tensor.dtype not in (np.int8, np.uint8, np.int32)):
            return _as_float(tensor, "dequant", value=quantization.dequantize(tensor.value))
        if (tensor, quantization) not in floats:
            floats[tensor, quantization] = result = _as_float(tensor, "dequant")
            operators.append(_conversion("DEQUANTIZE", tensor, result, quantization))
        return floats[tensor, quantization]

    for operator in graph.operators:
        for body in operator.bodies:
            spell_out_quantization(body)
        if _folded(operator):
            continue
        _compute_hybrid_in_floats(operator)
        reading, writing = _quantizations(operator)
        is_recurrent = operator.kind in RECURRENT
        if is_recurrent:
            _note_grids(operator, reading)
        operator.inputs = [
            dequantized(x, how, fold=is_recurrent) if x and how else x
            for x, how in zip(operator.inputs, reading, strict=True)
        ]
        stored = list(zip(operator.outputs, writing, strict=True))
        operator.outputs = [_as_float(x, "prequant") if how else x for x, how in stored]
        if operator.kind in ("QUANTIZE", "DEQUANTIZE"):  # all that is left to do is to widen or narrow a float
            source, result = operator.operands[0].dtype, np.dtype(operator.outputs[0].dtype)
            operator.kind = COPY if source == result else "CAST"
        operators.append(operator)
        for real, (tensor, how) in zip(operator.outputs, stored, strict=True):
            if how:
                operators.append(_conversion("QUANTIZE", real, tensor, how))
    graph.operators = operators


def _note_grids(operator: Operator, reading: list[Quantization | None]) -> None:
    """A recurrent operator rounds and saturates its state at every step, so its handler needs the steps and limits."""
    grids = np.zeros((3, len(reading)))
    for place, (tensor, how) in enumerate(zip(operator.inputs, reading, strict=True)):
        if tensor and how:
            limits = np.iinfo(str(tensor.dtype))
            grids[:, place] = (
                np.array([1, limits.min - how.zero_point[0], limits.max - how.zero_point[0]]) * how.scale[0]
            )
    operator.options |= zip(("operand_scales", "operand_lows", "operand_highs"), grids.tolist(), strict=True)


def _folded(operator: Operator) -> bool:
    """Sparse weights, 16-bit ones and those in variables become the plain constants that mappings look for."""
    if operator.kind not in (COPY, "DENSIFY", "DEQUANTIZE"):
        return False
    (source,), (result,) = operator.operands, operator.outputs
    if source.value is None or (operator.kind == "DEQUANTIZE" and source.quantization):
        return False
    result.shape, result.value = source.shape, source.value.astype(result.dtype, copy=False)
    return True


def _compute_hybrid_in_floats(operator: Operator) -> None:
    """The interpreter rounds float data to 8 bits in its own ways. Not rounding is closer to each, and faster."""
    if "asymmetric_quantize_inputs" in operator.options:
        operator.options["asymmetric_quantize_inputs"] = False
    if operator.kind in (*_PRODUCTS, *RECURRENT, "EMBEDDING_LOOKUP") and operator.outputs[0].dtype == _FLOAT:
        for place, tensor in enumerate(operator.inputs):
            # The first converters stored signed weights as uint8, and the kernels still read them so.
            if tensor and tensor.value is not None and tensor.quantization and tensor.dtype == np.uint8:
                value, scale = tensor.value.view(np.int8), tensor.quantization
                signed = replace(scale, zero_point=(0,) * len(scale.scale))
                operator.inputs[place] = replace(tensor, dtype=value.dtype, value=value, quantization=signed)


def _quantizations(operator: Operator) -> tuple[list[Quantization | None], list[Quantization | None]]:
    """What the interpreter takes each input and output to mean, which is not always what the file says."""
    # Elsewhere wide integers are indices and sizes.
    has_wide_values = operator.kind in ("QUANTIZE", "DEQUANTIZE", "FULLY_CONNECTED", *RECURRENT)
    data_type = operator.outputs[0].dtype
    first = next((x for x in operator.operands if x.dtype == data_type), None)

    def meaning(tensor: Tensor | None) -> Quantization | None:
        if tensor is None or tensor.dtype is None or operator.kind in _RAW or operator.is_flex:
            return None
        if tensor.dtype.itemsize > 2 and not has_wide_values:
            return None
        # tf2onnx's optimiser drops the conversions around these only for 8 bits.
        if operator.kind in _REARRANGING and tensor.dtype.itemsize == 2:
            return None
        if operator.kind in _KEEPING_SCALE and first is not None:
            shared = first.quantization if tensor.dtype == data_type else None
            return shared if shared and len(shared.scale) == 1 else None
        return tensor.quantization

    reading = [meaning(x) for x in operator.inputs]
    if operator.kind in _PRODUCTS:
        data, weights, bias = _PRODUCTS[operator.kind]
        if bias < len(reading) and (x := reading[data]) and (w := reading[weights]):
            scale = np.float32(x.scale[0]) * np.array(w.scale, np.float32)
            reading[bias] = Quantization(tuple(scale.tolist()), (0,) * len(scale))
    return reading, [meaning(x) for x in operator.outputs]


def _as_float(tensor: Tensor, suffix: str, value: np.ndarray | None = None) -> Tensor:
    return replace(tensor, name=tensor.name and f"{tensor.name}_{suffix}", dtype=_FLOAT, quantization=None, value=value)


def _conversion(kind: str, source: Tensor, result: Tensor, how: Quantization) -> Operator:
    to = helper.np_dtype_to_tensor_dtype(np.dtype(result.dtype))
    return Operator(
        kind, [source], [result], {"scale": how.scale, "zero_point": how.zero_point, "axis": how.axis, "to": to}
    )
