"""Small codes packed into words, least significant bit first."""

from onnx import TensorProto

from onnxcl.errors import InputError, ModelError
from onnxcl.graph.dims import Dim, ceil_div
from onnxcl.graph.dtypes import INT64, DType
from onnxcl.graph.tensor import Tensor, constant, iota
from onnxcl.operators.checks import dtype_of, size_in
from onnxcl.operators.registry import operator


@operator("Pack", since=29)
def pack(
    x: Tensor,
    *,
    axis: int = -1,
    bits: int | None = None,
    group_size: int | None = None,
    output_type: int = TensorProto.UINT8,
    radix: int | None = None,
) -> Tensor:
    _, powers, width = _grouping(bits, radix, group_size)
    word = _word_bits(dtype_of(output_type))
    groups = (_in_runs(x.move_axis(axis, -1).cast(INT64), len(powers)) * constant(powers, INT64)).sum(-1)
    words = _regrouped(groups, width, word, ceil_div(groups.shape[-1] * width, word))
    return words.cast(dtype_of(output_type)).move_axis(-1, axis)


@operator("Unpack", since=29)
def unpack(
    x: Tensor,
    count: Tensor,
    *,
    axis: int = -1,
    bits: int | None = None,
    group_size: int | None = None,
    radix: int | None = None,
) -> Tensor:
    radix, powers, width = _grouping(bits, radix, group_size)
    words, word, codes = x.move_axis(axis, -1), _word_bits(x.dtype), size_in(count, "count")
    number = ceil_div(codes, len(powers))
    if codes < 0 or words.shape[-1] != ceil_div(number * width, word):
        raise InputError(f"{words.shape[-1]} words do not hold exactly {codes} codes")
    groups = _regrouped(words.cast(INT64), word, width, number)
    digits = (_in_runs(groups, 1) / constant(powers, INT64)).map("rem", radix)
    return _joined(digits).slice(-1, 0, codes).cast("uint8").move_axis(-1, axis)


def _grouping(bits: int | None, radix: int | None, size: int | None) -> tuple[int, list[int], int]:
    """The radix, the weight of each code in a group, and the number of bits that a group takes."""
    if bits is not None and 1 <= bits <= 8 and radix is None and size is None:
        return 1 << bits, [1], bits
    if bits is None and radix and size and 2 <= radix <= 256 and 0 < size < 63 and radix**size < 2**63:
        return radix, [radix**n for n in range(size)], (radix**size - 1).bit_length()
    raise ModelError("it needs either bits from 1 to 8, or a radix from 2 to 256 and a group_size that fit an int64")


def _word_bits(dtype: DType) -> int:
    if dtype.name not in ("uint8", "uint32"):
        raise ModelError(f"words are uint8 or uint32, not {dtype}")
    return 8 * dtype.itemsize


def _regrouped(values: Tensor, given: int, wanted: int, count: Dim) -> Tensor:
    """The stream of `given` bits from each value, cut into `count` values of `wanted` bits."""
    stream = _joined(_in_runs(values, 1).map("shift_right", iota(given)) & 1)
    return _in_runs(stream, wanted).slice(-2, 0, count).map("shift_left", iota(wanted)).sum(-1)


def _in_runs(x: Tensor, length: int) -> Tensor:
    return x.pad_to_multiple(-1, length).reshape((*x.shape[:-1], ceil_div(x.shape[-1], length), length))


def _joined(x: Tensor) -> Tensor:
    return x.reshape((*x.shape[:-2], x.shape[-2] * x.shape[-1]))
