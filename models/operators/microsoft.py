"""onnxruntime's own operators, named as in `standard.py` and without their domain."""

import numpy as np

from onnxcl.models.operators.forms import Form, Row, each, fed, fixed, integers, node, normal, uniform, weights
from onnxcl.models.operators.standard import HALVING, MIDDLE, SAME, STEP, image, narrow_weights, octets, tokens

_CODING = STEP, MIDDLE
_SIGNED = STEP, np.int8(0)


def _coded(n: int) -> tuple[object, ...]:
    return octets(1, 64, 28 * n, 56), *_CODING


def _four_bits(rows: int, columns: int, **attributes: int) -> Form:
    packed, scales = fixed(octets(columns, 24, 16)), weights(columns, 24)
    return node(normal(1, rows, 768), packed, scales, K=768, N=columns, bits=4, block_size=32, **attributes)


def _grouped_queries(new: int, past: int, heads: int) -> Form:
    inputs = [normal(1, new, heads * 64 * times) for times in (3, 1, 1)] + [normal(1, heads, past, 64)] * 2
    lengths = fed(np.array([past + new - 1], np.int32)), fed(np.int32(past + new))
    return node(*inputs, *lengths, num_heads=3 * heads, kv_num_heads=heads, outputs=3)


def _embedding(n: int, *, is_quantised: bool) -> Form:
    ids = [integers(below, n, 128, dtype=np.int32) for below in (4096, 2)]
    shapes = [(4096, 768), (128, 768), (2, 768), (768,), (768,)]
    if not is_quantised:
        return node(*ids, *(weights(*shape) for shape in shapes), outputs=2)
    return node(*ids, *(fixed(octets(*shape)) for shape in shapes), None, *[STEP] * 5, *[MIDDLE] * 5, outputs=2)


def _quantised_lstm(n: int) -> Form:
    matrices = [narrow_weights(1, width, 1024) for width in (128, 256)]
    return node(normal(20 * n, 1, 128), *matrices, *[None] * 5, *[[0.001], np.zeros(1, np.int8)] * 2, hidden_size=256)


MICROSOFT: dict[str, Row] = {
    **each("Gelu QuickGelu", lambda n: node(tokens(n))),
    **each("BiasGelu FastGelu", lambda n: node(tokens(n), weights(768))),
    **each("SkipLayerNormalization SkipSimplifiedLayerNormalization", lambda n: node(*[tokens(n)] * 2, weights(768))),
    "Attention": lambda n: node(normal(n, 128, 384), weights(384, 1152), weights(1152), num_heads=6),
    "EmbedLayerNormalization": lambda n: _embedding(n, is_quantised=False),
    "FusedConv": lambda n: node(image(n), weights(64, 64, 3, 3), activation="Relu", **SAME),
    "FusedGemm": lambda n: node(normal(128 * n, 768), weights(768, 768), weights(768), activation="Relu"),
    "FusedMatMul": lambda n: node(*[normal(4 * n, 128, 64)] * 2, transB=1, alpha=0.125),
    "GatherBlockQuantized": lambda n: node(
        fixed(octets(4096, 384)), integers(4096, 128 * n), weights(4096, 24), block_size=32
    ),
    "GroupQueryAttention-prompt": lambda n: _grouped_queries(256, 0, n),
    "GroupQueryAttention-token": lambda n: _grouped_queries(1, 200 * n, 3),
    "MatMulNBits-prompt": lambda n: _four_bits(16 * n, 768),
    "MatMulNBits-token": lambda n: _four_bits(1, 768 * n),
    "MatMulNBits-token-rounded": lambda n: _four_bits(1, 768 * n, accuracy_level=4),
    "MultiHeadAttention": lambda n: node(*[normal(n, 128, 768)] * 3, num_heads=12),
    "RotaryEmbedding": lambda n: node(tokens(n), fed(np.arange(128 * n)[None]), *[fixed(uniform(2048, 32))] * 2),
    "DequantizeLinear": lambda n: node(*_coded(n)),
    "DynamicQuantizeLSTM": _quantised_lstm,
    "DynamicQuantizeMatMul": lambda n: node(tokens(n), narrow_weights(768, 768), *_SIGNED),
    "MatMulIntegerToFloat": lambda n: node(octets(128 * n, 768), narrow_weights(768, 768), STEP, *_CODING),
    "NhwcMaxPool": lambda n: node(octets(1, 28 * n, 56, 64), **HALVING),
    "QAttention": lambda n: node(
        octets(n, 128, 384), narrow_weights(384, 1152), weights(1152), STEP, 0.001, None, MIDDLE, num_heads=6
    ),
    "QEmbedLayerNormalization": lambda n: _embedding(n, is_quantised=True),
    "QGemm": lambda n: node(octets(128 * n, 768), *_CODING, narrow_weights(768, 768), *_SIGNED),
    **each("QLinearAdd QLinearMul", lambda n: node(*_coded(n), *_coded(n), *_CODING)),
    **each("QLinearGlobalAveragePool QLinearLeakyRelu QLinearSigmoid", lambda n: node(*_coded(n), *_CODING)),
    "QLinearAveragePool": lambda n: node(*_coded(n), *_CODING, **HALVING),
    "QLinearConcat": lambda n: node(2 * STEP, MIDDLE, *_coded(n), *_coded(n), axis=1),
    "QLinearConv": lambda n: node(
        octets(1, 28 * n, 56, 64), *_CODING, narrow_weights(64, 64, 3, 3), *_SIGNED, 2.0, MIDDLE, channels_last=1
    ),
    "QLinearSoftmax": lambda n: node(*_coded(n), 1 / 256, np.uint8(0), axis=-1, opset_=13),
    "QLinearWhere": lambda n: node(image(n).then(np.signbit), *_coded(n), *_coded(n), *_CODING),
    "QuantizeLinear": lambda n: node(image(n), *_CODING),
}
