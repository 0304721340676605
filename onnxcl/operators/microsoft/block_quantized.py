"""Products with weights of a few bits, and lookups in them, as onnxruntime's quantiser writes them."""

import math

import numpy as np

from onnxcl.errors import ModelError, UnsupportedError
from onnxcl.graph.dims import ceil_div
from onnxcl.graph.dtypes import FLOAT32, INT64, element, is_float, is_integer
from onnxcl.graph.primitives import replaced
from onnxcl.graph.quantized import Dequantize, as_words
from onnxcl.graph.tensor import Tensor, constant, where
from onnxcl.operators.checks import broadcastable, shaped, unless_empty
from onnxcl.operators.linear import matmul
from onnxcl.operators.quantization import dequantize_linear
from onnxcl.operators.registry import operator

_AS_BYTES = 4  # the accuracy level that lets a product round its activations to 8 bits


@operator("com.microsoft.MatMulNBits")
def matmul_n_bits(
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    blocks_of_terms: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    accuracy_level: int = 0,
    bits: int = 4,
    block_size: int,
    weight_prepacked: int = 0,
) -> Tensor:
    if weight_prepacked or b.size == 0:
        raise UnsupportedError("its weights are left out, or laid out for one kind of GPU")
    _check_format(bits, block_size)
    if min(K, N) < 1 or a.rank == 0 or a.shape[-1] != K or not is_float(a.dtype) or scales.dtype != a.dtype:
        raise ModelError(f"a {a.dtype} input of shape {a.shape} does not fit K={K}, N={N} and {scales.dtype} scales")
    blocks = math.ceil(K / block_size)
    codes, scales = _rows(b, N, blocks * block_size * bits // 8, "B"), _rows(scales, N, blocks, "scales")
    zeros = _zero_points(unless_empty(zeros), N, blocks, bits)
    if blocks_of_terms := unless_empty(blocks_of_terms):
        if blocks_of_terms.rank != 1 or blocks_of_terms.size < K:
            raise ModelError(f"g_idx has shape {blocks_of_terms.shape}, but needs a block for each of {K} terms")
        owners = blocks_of_terms.slice(0, 0, K)
        steps = _dequantized(Dequantize(bits, K, K), codes, constant(1, FLOAT32), constant(0, FLOAT32))
        weights = (steps - (zeros.gather(1, owners) if zeros.rank else zeros).cast(FLOAT32)) * scales.gather(
            1, owners
        ).widen()
    else:
        weights = _dequantized(
            Dequantize(bits, block_size, K, may_round=accuracy_level == _AS_BYTES), codes, scales, zeros
        )
    y = matmul(a.widen(), weights.permute((1, 0)))
    return (y + shaped(bias, (N,), "the bias").cast(FLOAT32) if bias else y).cast(a.dtype)


@operator("com.microsoft.GatherBlockQuantized")
def gather_block_quantized(
    data: Tensor,
    indices: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    """Unlike in a Gather, an index that is out of range gives zeros."""
    axis, along = data.axis(gather_axis), data.axis(quantize_axis)
    if not is_integer(indices.dtype) or not is_float(scales.dtype) or scales.rank != data.rank:
        raise ModelError(f"it cannot take {indices.dtype} indices, or {scales.dtype} scales of shape {scales.shape}")
    if zeros and zeros.dtype != data.dtype:
        raise ModelError(f"{data.dtype} data cannot have zero points of type {zeros.dtype}")
    if data.dtype == np.uint8:
        table = _table_in_bytes(data, scales, zeros, bits, block_size, along)
    elif element(data.dtype).bits <= 8:
        block_size = block_size or int(data.shape[along])
        wanted = replaced(data.shape, along, ceil_div(data.shape[along], max(block_size, 1)))
        scales = broadcastable(scales, wanted, "scales").broadcast_to(wanted)
        table = dequantize_linear(data, scales, zeros, axis=along, block_size=block_size)
    else:
        raise ModelError(f"its data cannot have the type {data.dtype}")
    count, indices = table.shape[axis], indices.cast(INT64)
    inside = (indices >= -count) & (indices < count)
    rows = table.gather(axis, where(indices < 0, indices + count, indices).clip(0, count - 1))
    return where(inside.reshape((*inside.shape, *[1] * (table.rank - 1 - axis))), rows, 0).cast(scales.dtype)


def _table_in_bytes(data: Tensor, scales: Tensor, zeros: Tensor | None, bits: int, block: int, axis: int) -> Tensor:
    _check_format(bits, block)
    if axis != data.rank - 1:
        raise UnsupportedError("its bytes are quantised along another axis than the last")
    *lead, width = map(int, data.shape)
    rows, length = math.prod(lead), width * 8 // bits
    blocks = math.ceil(length / block)
    parts = _rows(data, rows, width, "data"), _rows(scales, rows, blocks, "scales")
    return _dequantized(Dequantize(bits, block, length), *parts, _zero_points(zeros, rows, blocks, bits)).reshape(
        (*lead, length)
    )


def _check_format(bits: int, block_size: int) -> None:
    if bits not in (2, 4, 8) or block_size < 16 or block_size.bit_count() != 1:
        raise ModelError(f"bits must be 2, 4 or 8, and block_size a power of two from 16, not {bits} and {block_size}")


def _rows(x: Tensor, rows: int, length: int, name: str) -> Tensor:
    if x.size != rows * length:
        raise ModelError(f"{name} has shape {x.shape}, which is not {rows} rows of {length}")
    return x.reshape((rows, length))


def _zero_points(zeros: Tensor | None, rows: int, blocks: int, bits: int) -> Tensor:
    """One for each block, or a scalar. Those in bytes are packed as the codes are."""
    if zeros is None:
        return constant(2 ** (bits - 1), np.uint8)
    if is_float(zeros.dtype):
        return _rows(zeros, rows, blocks, "zero_points")
    if zeros.dtype != np.uint8:
        raise ModelError(f"zero points cannot have the type {zeros.dtype}")
    width = math.ceil(blocks * bits / 8)
    packed = _rows(zeros, rows, width, "zero_points").reshape((rows, width, 1))
    codes: Tensor = packed.map("shift_right", constant(np.arange(0, 8, bits), np.uint8)) & 2**bits - 1
    return codes.reshape((rows, width * 8 // bits)).slice(1, 0, blocks)


def _dequantized(op: Dequantize, codes: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
    if codes.dtype != np.uint8:
        raise ModelError(f"its packed weights must be uint8, not {codes.dtype}")
    return Tensor.make(op, codes if codes.value is None else constant(as_words(codes.value)), scales, zeros)
