"""DequantizePacked: GGUF's formats, in which each block of bytes holds its own scales beside its codes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

from onnx import TensorProto

from onnxcl.errors import ModelError, UnsupportedError
from onnxcl.graph.dims import product
from onnxcl.graph.dtypes import FLOAT16, FLOAT32, INT32, is_float
from onnxcl.graph.tensor import Tensor, concat, constant, full, iota
from onnxcl.operators.axes import along, repeat
from onnxcl.operators.checks import dtype_of, shaped
from onnxcl.operators.registry import operator

_WITH_CODEBOOKS = {f"gguf:iq{name}" for name in ("1_s", "1_m", "2_xxs", "2_xs", "2_s", "3_xxs", "3_s")}
_NONLINEAR = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]
_TWICE_FLOAT4 = [sign * size for sign in (1, -1) for size in (0, 1, 2, 3, 4, 6, 8, 12)]
# Half of what each scale byte means, to go with the doubled values above.
_HALF_E8M0 = [2.0 ** (byte - 128) for byte in range(256)]


def _ue4m3(byte: int) -> float:
    """An unsigned float with 4 bits of exponent and 3 of mantissa. The top bit is unused, and NaN counts as 0."""
    if byte == 0x7F:
        return 0.0
    exponent, mantissa = divmod(byte & 0x7F, 8)
    return mantissa / 8 * 2.0**-6 if exponent == 0 else (1 + mantissa / 8) * 2.0 ** (exponent - 7)


_HALF_UE4M3 = [_ue4m3(byte) / 2 for byte in range(256)]


@operator("DequantizePacked", since=29)
def dequantize_packed(x: Tensor, *, format: str, output_dtype: int = TensorProto.FLOAT, shape: Sequence[int]) -> Tensor:
    if format in _WITH_CODEBOOKS:
        raise UnsupportedError(f"the format {format!r} needs a codebook")
    dtype = dtype_of(output_dtype)
    if format not in _FORMATS or x.dtype.name != "uint8" or not is_float(dtype):
        raise ModelError(f"there is no format {format!r} from {x.dtype} to {dtype}")
    elements, size, decode = _FORMATS[format]
    if min(shape, default=-1) < 0 or shape[-1] % elements:
        raise ModelError(f"shape {list(shape)} does not end in whole blocks of {elements}")
    count = product(shape) // elements
    blocks = shaped(x, (count * size,), "the payload").reshape((count, size))
    return decode(_Blocks(blocks)).reshape(shape).cast(dtype) if count else full(shape, 0, dtype)


@dataclass(frozen=True)
class _Blocks:
    """Reads a field at the same bytes of every block, as [blocks, values]."""

    payload: Tensor

    def codes(self, start: int, end: int, bits: int = 8, run: int = 1) -> Tensor:
        """Each `run` of bytes gives the lowest `bits` of them all, then the next `bits` of them all, and so on."""
        count = self.payload.shape[0]
        runs = self.payload.slice(1, start, end - start).cast(INT32).reshape((count, (end - start) // run, 1, run))
        planes = runs.map("shift_right", along(iota(8 // bits, INT32) * bits, 2, 4)) & ((1 << bits) - 1)
        return planes.reshape((count, (end - start) * 8 // bits))

    def signed(self, start: int, end: int) -> Tensor:
        return self.payload.slice(1, start, end - start).bitcast("int8")

    def number(self, start: int, size: int = 2) -> Tensor:
        """A little-endian float of 2 or 4 bytes."""
        word = self.codes(start, start + size).cast("uint32").map("shift_left", iota(size, "uint32") * 8)
        return word.sum(1, keepdims=True).cast(f"uint{8 * size}").bitcast(FLOAT16 if size == 2 else FLOAT32)

    def ternary(self, start: int, end: int, digits: int) -> Tensor:
        """Each byte is a fraction in base 3."""
        count = self.payload.shape[0]
        powers = along(constant([3**n for n in range(digits)], INT32), 1, 3)
        shifted = (self.codes(start, end).reshape((count, 1, end - start)) * powers) & 255
        return (shifted * 3 / 256).reshape((count, digits * (end - start)))


def _scaled(*factors: Tensor, size: int | None = None) -> Tensor:
    """The product, from left to right. Each factor's values cover equal parts of the block."""
    size = size or int(factors[-1].shape[1])
    return reduce(Tensor.__mul__, [repeat(x.cast(FLOAT32), 1, size // x.shape[1], each=True) for x in factors])


def _looked_up(table: Sequence[float], codes: Tensor) -> Tensor:
    return constant(table, FLOAT32).gather(0, codes)


def _five_bits(b: _Blocks, start: int) -> Tensor:
    return b.codes(start + 4, start + 20, 4, 16) + 16 * b.codes(start, start + 4, 1)


def _q2_k(b: _Blocks) -> Tensor:
    pairs = b.codes(0, 16)
    return _scaled(b.number(80), pairs & 15, b.codes(16, 80, 2, 32)) - _scaled(b.number(82), pairs / 16, size=256)


def _q3_k(b: _Blocks) -> Tensor:
    scales = b.codes(96, 104, 4, 8) + 16 * b.codes(104, 108, 2, 4) - 32
    return _scaled(b.number(108), scales, b.codes(32, 96, 2, 32) + 4 * b.codes(0, 32, 1, 32) - 4)


def _with_six_bit_scales(b: _Blocks, codes: Tensor) -> Tensor:
    """Four scales and four offsets take a byte each, whose spare bits complete the nibbles of the other eight."""
    nibbles = b.codes(12, 16)
    scales, offsets = (
        concat([whole & 63, low + 16 * (whole / 64)], 1)
        for whole, low in [(b.codes(4, 8), nibbles & 15), (b.codes(8, 12), nibbles / 16)]
    )
    return _scaled(b.number(0), scales, codes) - _scaled(b.number(2), offsets, size=256)


def _q6_k(b: _Blocks) -> Tensor:
    return _scaled(b.number(208), b.signed(192, 208), b.codes(0, 128, 4, 64) + 16 * b.codes(128, 192, 2, 32) - 32)


def _iq4_xs(b: _Blocks) -> Tensor:
    scales = b.codes(4, 8, 4) + 16 * b.codes(2, 4, 2) - 32
    return _scaled(b.number(0), scales, _looked_up(_NONLINEAR, b.codes(8, 136, 4, 16)))


def _tq1_0(b: _Blocks) -> Tensor:
    return _scaled(b.number(52), concat([b.ternary(0, 32, 5), b.ternary(32, 48, 5), b.ternary(48, 52, 4)], 1) - 1)


def _float4(scales: Sequence[float], b: _Blocks, count: int, run: int) -> Tensor:
    values = _looked_up(_TWICE_FLOAT4, b.codes(count, count + count * run, 4, run))
    return _scaled(_looked_up(scales, b.codes(0, count)), values)


# The elements and the bytes in a block, and how to decode it.
_FORMATS: dict[str, tuple[int, int, Callable[[_Blocks], Tensor]]] = {
    "gguf:q1_0": (128, 18, lambda b: _scaled(b.number(0), 2 * b.codes(2, 18, 1) - 1)),
    "gguf:q2_0": (64, 18, lambda b: _scaled(b.number(0), b.codes(2, 18, 2) - 1)),
    "gguf:q4_0": (32, 18, lambda b: _scaled(b.number(0), b.codes(2, 18, 4, 16) - 8)),
    "gguf:q4_1": (32, 20, lambda b: _scaled(b.number(0), b.codes(4, 20, 4, 16)) + b.number(2).widen()),
    "gguf:q5_0": (32, 22, lambda b: _scaled(b.number(0), _five_bits(b, 2) - 16)),
    "gguf:q5_1": (32, 24, lambda b: _scaled(b.number(0), _five_bits(b, 4)) + b.number(2).widen()),
    "gguf:q8_0": (32, 34, lambda b: _scaled(b.number(0), b.signed(2, 34))),
    "gguf:q8_1": (32, 36, lambda b: _scaled(b.number(0), b.signed(4, 36))),
    "gguf:q2_k": (256, 84, _q2_k),
    "gguf:q3_k": (256, 110, _q3_k),
    "gguf:q4_k": (256, 144, lambda b: _with_six_bit_scales(b, b.codes(16, 144, 4, 32))),
    "gguf:q5_k": (256, 176, lambda b: _with_six_bit_scales(b, b.codes(48, 176, 4, 32) + 16 * b.codes(16, 48, 1, 32))),
    "gguf:q6_k": (256, 210, _q6_k),
    "gguf:q8_k": (256, 292, lambda b: _scaled(b.number(0, 4), b.signed(4, 260))),
    "gguf:iq4_nl": (32, 18, lambda b: _scaled(b.number(0), _looked_up(_NONLINEAR, b.codes(2, 18, 4, 16)))),
    "gguf:iq4_xs": (256, 136, _iq4_xs),
    "gguf:tq1_0": (256, 54, _tq1_0),
    "gguf:tq2_0": (256, 66, lambda b: _scaled(b.number(64), b.codes(0, 64, 2, 32) - 1)),
    "gguf:mxfp4": (32, 17, lambda b: _float4(_HALF_E8M0, b, 1, 16)),
    "gguf:nvfp4": (64, 36, lambda b: _float4(_HALF_UE4M3, b, 4, 8)),
}
