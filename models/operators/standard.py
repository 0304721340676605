"""ONNX's own operators. A row's name is its operator, and after a hyphen its form."""

from typing import Any

import numpy as np
from onnx import TensorProto

from onnxcl.graph.dtypes import Data
from onnxcl.models.operators.forms import (
    Drawn,
    Form,
    Row,
    distinct,
    each,
    fed,
    fixed,
    flags,
    integers,
    node,
    nodes,
    normal,
    shuffled,
    uniform,
    variants,
    weights,
)

SAME: dict[str, Any] = {"pads": [1, 1, 1, 1]}
HALVING: dict[str, Any] = {"kernel_shape": [3, 3], "strides": [2, 2], **SAME}
STEP, MIDDLE = 1 / 32, np.uint8(128)  # the scale and the zero point of `octets`
_LONG = 100_000
_REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"
_STEPS = """y, sums = Loop(count, go, x)
    <body = step (int64 i, bool on, float[64] h) => (bool more, float[64] o, float s) {{
        a = MatMul(h, w)  b = Add(a, x)  o = Tanh(b)  s = ReduceSum<keepdims = 0>(o)  more = {}
    }}>"""
_ATTENTION = """t = Transpose<perm = [0, 1, 3, 2]>(k)  a = MatMul(q, t)  s = Mul(a, c)
    {}  p = Softmax(r)  y = MatMul(p, v)"""
_STACK = """a = Conv<pads = [1, 1, 1, 1]>(x, u)  b = Relu(a)  c = Conv<pads = [1, 1, 1, 1]>(b, v)  d = Relu(c)
    y = Conv<pads = [1, 1, 1, 1]>(d, w)"""


def image(n: int, channels: int = 64) -> Drawn:
    return normal(1, channels, 28 * n, 56)


def tokens(n: int, width: int = 768) -> Drawn:
    return normal(1, 128 * n, width)


def octets(*shape: int) -> Drawn:
    return integers(256, *shape, dtype=np.uint8)


def narrow_weights(*shape: int) -> Drawn:
    """In 7 bits, so that onnxruntime's products do not saturate on any CPU."""
    return fixed(integers(64, *shape, dtype=np.int8, low=-64))


def _boxes(*shape: int, extent: float) -> Drawn:
    def corners(x: Data) -> Data:
        start, size = extent * x[..., :2], extent / 4 * x[..., 2:]
        return np.concatenate([start, start + size], -1)

    return uniform(*shape, 4).then(corners)


def _suppression(n: int, classes: int, limit: int, threshold: float) -> Form:
    return node(_boxes(1, 840 * n, extent=640), distinct(1, classes, 840 * n), [limit], [0.45], [threshold])


def _recurrent(n: int, gates: int, batch: int = 1, directions: int = 1) -> Form:
    matrices = [weights(directions, gates * 256, width) for width in (128, 256)]
    direction = "forward" if directions == 1 else "bidirectional"
    return node(normal(20 * n, batch, 128), *matrices, hidden_size=256, direction=direction)


def _steps(n: int, condition: str) -> Form:
    return nodes(_STEPS.format(condition), x=normal(64), count=fed(100 * n), go=True, w=weights(64, 64), limit=1e9)


def _attention(n: int, masking: str) -> Form:
    heads = {name: normal(1, n, 512, 64) for name in "qkv"}
    return nodes(_ATTENTION.format(masking), **heads, c=0.125, **({"low": -1e9, "one": 1} if "low" in masking else {}))


def _stack(n: int, width: int) -> Form:
    u, v, w = weights(width, 3, 3, 3), weights(width, width, 3, 3), weights(3, width, 3, 3)
    return nodes(_STACK, x=normal(1, 3, 32 * n, 256), u=u, v=v, w=w)


def _sequence(n: int, text: str, **more: Any) -> Form:
    """`text` makes the sequence `t` from `s`, the rows of a matrix."""
    return nodes(f"s = SplitToSequence(x)  {text}  y = ConcatFromSequence<axis = 0>(t)", x=normal(10 * n, 4096), **more)


def _unpooling(n: int) -> Form:
    corners = np.arange(64 * 28 * n * 56).reshape(1, 64, 28 * n, 56)[:, :, ::2, ::2].copy()
    return node(normal(*corners.shape), fed(corners), kernel_shape=[2, 2], strides=[2, 2])


def _ngrams(n: int) -> Form:
    pool = [*range(100), *(x for pair in range(400) for x in divmod(pair, 20))]
    lengths: dict[str, Any] = {"min_gram_length": 1, "max_gram_length": 2, "max_skip_count": 0}
    places = list(range(500))
    words = integers(100, 8 * n, 128)
    return node(words, mode="TF", ngram_counts=[0, 100], ngram_indexes=places, pool_int64s=pool, **lengths)


_ELEMENTWISE: dict[str, Row] = {
    **each(
        "Abs Asinh Atan Ceil Celu Cos Cosh Dropout Elu Erf Exp Floor Gelu HardSigmoid HardSwish Identity IsInf IsNaN "
        "LeakyRelu Mish Neg Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Tanh ThresholdedRelu",
        lambda n: node(image(n)),
    ),
    **each("Acos Asin Atanh Log Reciprocal Sqrt Tan", lambda n: node(uniform(_LONG * n))),
    **each("Add Div Equal Greater GreaterOrEqual Less LessOrEqual Max Min Mul Sub", lambda n: node(image(n), image(n))),
    **each("Mean Sum", lambda n: node(image(n), image(n), image(n))),
    **each("And Or Xor", lambda n: node(flags(_LONG * n), flags(_LONG * n))),
    **each(
        "BitwiseAnd BitwiseOr BitwiseXor Div-integers Mod",
        lambda n: node(integers(10**6, _LONG * n), integers(1000, _LONG * n, low=1)),
    ),
    **each("Add-channels PRelu", lambda n: node(image(n), weights(64, 1, 1))),
    "Acosh": lambda n: node(uniform(_LONG * n, low=1, high=9)),
    "Add-outer": lambda n: node(normal(128 * n, 1), normal(768)),
    "BitCast": lambda n: node(image(n), to=TensorProto.INT32, opset=26),
    "BitShift": lambda n: node(integers(999, _LONG * n, dtype=np.uint32), np.array([3], np.uint32), direction="LEFT"),
    "BitwiseNot": lambda n: node(integers(999, _LONG * n)),
    "Cast-from-bytes": lambda n: node(octets(_LONG * n), to=TensorProto.FLOAT),
    "Cast-to-halves": lambda n: node(image(n), to=TensorProto.FLOAT16),
    "Cast-to-integers": lambda n: node(image(n), to=TensorProto.INT64),
    "CastLike": lambda n: node(integers(999, _LONG * n), 0.0),
    "Clip": lambda n: node(image(n), 0.0, 6.0),
    "Gelu-tanh": lambda n: node(image(n), approximate="tanh"),
    "Mod-floats": lambda n: node(image(n), 0.75, fmod=1),
    "Not": lambda n: node(flags(_LONG * n)),
    "Pow": lambda n: node(uniform(_LONG * n), normal(_LONG * n)),
    "Pow-square": lambda n: node(image(n), 2.0),
    "Swish": lambda n: node(image(n), opset=24),
    "Where": lambda n: node(flags(1, 64, 28 * n, 56), image(n), image(n)),
}

_MOVES: dict[str, Row] = {
    "CenterCropPad": lambda n: node(image(n), [24 * n, 64], axes=[2, 3]),
    "Col2Im": lambda n: node(normal(1, 16 * 9, 28 * n * 56), [28 * n, 56], [3, 3], **SAME),
    "Concat-channels": lambda n: node(image(n), image(n, 32), axis=1),
    "Concat-last": lambda n: node(*[normal(25_000 * n, 1)] * 4, axis=1),
    "Concat-many": lambda n: node(*[normal(n, 2048)] * 48, axis=0),
    "ConstantOfShape": lambda n: node(fed([128 * n, 768])),
    "DepthToSpace": lambda n: node(image(n), blocksize=2, mode="CRD"),
    "Expand": lambda n: node(normal(128 * n, 1), [1, 768]),
    "EyeLike": lambda n: node(normal(128 * n, 768)),
    "Flatten": lambda n: node(image(n)),
    **variants("Pad", "constant edge reflect", lambda n, x: node(image(n), [0, 0, 1, 1] * 2, mode=x)),
    "Range": lambda n: node(fed(0), fed(_LONG * n), fed(1)),
    "Reshape": lambda n: node(image(n), [64, -1]),
    "ReverseSequence": lambda n: node(normal(50 * n, 8, 256), integers(50 * n, 8, low=1)),
    **each("Shape Size Squeeze", lambda n: node(image(n))),
    "Slice": lambda n: node(image(n), [16], [48], [1]),
    "Slice-strided": lambda n: node(image(n), [0, 0], [28 * n, 56], [2, 3], [2, 2]),
    "SpaceToDepth": lambda n: node(image(n), blocksize=2),
    "Split-channels": lambda n: node(image(n), axis=1, num_outputs=2, outputs=2),
    "Split-last": lambda n: node(tokens(n), axis=2, num_outputs=3, outputs=3),
    "Tile": lambda n: node(normal(32 * n, 192), [4, 4]),
    "Transpose-channels-last": lambda n: node(image(n), perm=[0, 2, 3, 1]),
    "Transpose-heads": lambda n: node(normal(1, 128 * n, 12, 64), perm=[0, 2, 1, 3]),
    "Transpose-matrix": lambda n: node(normal(128 * n, 768)),
    "Transpose-pixels": lambda n: node(normal(1, 64 * n, 640, 3), perm=[0, 3, 1, 2]),
    "Trilu": lambda n: node(normal(n, 320, 320)),
    "Unsqueeze": lambda n: node(image(n), [0]),
}

_INDEXING: dict[str, Row] = {
    "Compress": lambda n: node(normal(1000 * n, 84), flags(1000 * n), axis=0),
    "Compress-flat": lambda n: node(normal(_LONG * n), flags(_LONG * n)),
    "Gather-last": lambda n: node(tokens(n), integers(768, 512), axis=2),
    "Gather-rows": lambda n: node(weights(4096, 768), integers(4096, 128 * n)),
    "GatherElements": lambda n: node(tokens(n), integers(768, 1, 128 * n, 768), axis=2),
    "GatherND": lambda n: node(normal(512, 512), integers(512, _LONG * n, 2)),
    "NonMaxSuppression-classes": lambda n: _suppression(n, 80, 100, 0.999),
    "NonMaxSuppression-limited": lambda n: _suppression(n, 1, 100, 0.0),
    "NonMaxSuppression-threshold": lambda n: _suppression(n, 1, 300, 0.98),
    "NonMaxSuppression-unlimited": lambda n: _suppression(n, 1, 2**63 - 1, 0.0),
    "NonZero-dense": lambda n: node(flags(128 * n, 768)),
    "NonZero-sparse": lambda n: node(flags(_LONG * n, share=0.01)),
    "OneHot": lambda n: node(integers(1000, 100 * n), 1000, [0.0, 1.0]),
    "Scatter": lambda n: node(normal(_LONG * n), shuffled(_LONG * n), normal(_LONG * n), opset=10),
    "ScatterElements": lambda n: node(tokens(n), integers(768, 1, 128 * n, 1), tokens(n, 1), axis=2),
    **variants(
        "ScatterElements",
        "add max",
        lambda n, x: node(normal(1000), integers(1000, _LONG * n), normal(_LONG * n), reduction=x),
    ),
    "ScatterElements-add-rows": lambda n: node(
        normal(300 * n, 64),
        integers(300 * n, 1500 * n, 1).then(lambda x: x.repeat(64, 1)),
        normal(1500 * n, 64),
        reduction="add",
    ),
    "ScatterND": lambda n: node(normal(_LONG * n), shuffled(_LONG * n, 1), normal(_LONG * n)),
    "ScatterND-add": lambda n: node(
        normal(300 * n, 64), integers(300 * n, 1500 * n, 1), normal(1500 * n, 64), reduction="add"
    ),
    "ScatterND-rows": lambda n: node(normal(128 * n, 768), shuffled(32 * n, 1), normal(32 * n, 768)),
    "TensorScatter": lambda n: node(normal(1, 8, 200 * n, 64), normal(1, 8, 1, 64), fed([100]), opset=24),
    "TfIdfVectorizer": _ngrams,
    "TopK": lambda n: node(distinct(_LONG * n), [100], outputs=2),
    "TopK-rows": lambda n: node(distinct(100 * n, 1000), [5], outputs=2),
    "TopK-sort": lambda n: node(distinct(20_000 * n), [20_000 * n], outputs=2),
    "Unique": lambda n: node(integers(1000, _LONG * n)),
    "Unique-inverse": lambda n: node(integers(10_000 * n, 10_000 * n), outputs=4),
}

_SUMS: dict[str, Row] = {
    **{f"Reduce{x}": lambda n: node(uniform(128 * n, 768, high=1.1, low=0.9), [1]) for x in _REDUCTIONS.split()},
    **each("ReduceMax-first ReduceSum-first", lambda n: node(normal(128 * n, 768), [0])),
    **each("ReduceMax-all ReduceSum-all", lambda n: node(uniform(_LONG * n))),
    **each("ReduceMax-channels ReduceMean-channels", lambda n: node(image(n), [1])),
    "ReduceSum-short": lambda n: node(normal(25_000 * n, 4), [1]),
    **each("ArgMax ArgMin Hardmax LogSoftmax LpNormalization Softmax", lambda n: node(tokens(n), axis=2)),
    **each("ArgMax-channels Softmax-channels", lambda n: node(image(n), axis=1)),
    **each("ArgMax-long Softmax-long", lambda n: node(normal(15_000 * n), axis=0)),
    "Softmax-short": lambda n: node(normal(25_000 * n, 4)),
    "CumProd": lambda n: node(uniform(128 * n, 768, low=0.9, high=1.1), 1, opset=26),
    "CumSum-first": lambda n: node(tokens(n), 1),
    "CumSum-last": lambda n: node(tokens(n), 2),
    "CumSum-long": lambda n: node(normal(_LONG * n).then(np.sign), 0),
    "BatchNormalization": lambda n: node(image(n), *[fixed(uniform(64))] * 4),
    "GroupNormalization": lambda n: node(image(n), weights(64), weights(64), num_groups=32),
    "InstanceNormalization": lambda n: node(image(n), weights(64), weights(64)),
    "LRN": lambda n: node(image(n), size=5),
    "LayerNormalization": lambda n: node(tokens(n), weights(768), weights(768)),
    "MeanVarianceNormalization": lambda n: node(image(n)),
    "RMSNormalization": lambda n: node(tokens(n), weights(768), opset=23),
    "SimplifiedLayerNormalization": lambda n: node(tokens(n), weights(768)),
    **each(
        "NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss",
        lambda n: node(uniform(100 * n, 1000), integers(1000, 100 * n)),
    ),
}

_WINDOWS: dict[str, Row] = {
    "Conv-1d": lambda n: node(normal(1, 128, 400 * n), weights(128, 128, 7), pads=[3, 3]),
    "Conv-1x1": lambda n: node(image(n), weights(256, 64, 1, 1)),
    "Conv-1x7": lambda n: node(image(n), weights(64, 64, 1, 7), pads=[0, 3, 0, 3]),
    "Conv-3d": lambda n: node(normal(1, 16, 4 * n, 32, 32), weights(32, 16, 3, 3, 3), pads=[1] * 6),
    "Conv-3x3": lambda n: node(image(n), weights(64, 64, 3, 3), **SAME),
    "Conv-5x5": lambda n: node(image(n), weights(64, 64, 5, 5), pads=[2] * 4),
    "Conv-depthwise": lambda n: node(image(n), weights(64, 1, 3, 3), group=64, **SAME),
    "Conv-depthwise-1d": lambda n: node(normal(1, 256, 200 * n), weights(256, 1, 31), group=256, pads=[15, 15]),
    "Conv-depthwise-7x7": lambda n: node(image(n), weights(64, 1, 7, 7), group=64, pads=[3] * 4),
    "Conv-dilated": lambda n: node(image(n), weights(64, 64, 3, 3), dilations=[4, 4], pads=[4] * 4),
    "Conv-grouped": lambda n: node(image(n, 128), weights(128, 4, 3, 3), group=32, **SAME),
    "Conv-patches": lambda n: node(normal(n, 3, 224, 224), weights(384, 3, 16, 16), strides=[16, 16]),
    "Conv-stack-thin": lambda n: _stack(n, 8),
    "Conv-stack-wide": lambda n: _stack(n, 64),
    "Conv-stem": lambda n: node(normal(n, 3, 224, 224), weights(64, 3, 7, 7), strides=[2, 2], pads=[3] * 4),
    "Conv-strided": lambda n: node(image(n), weights(128, 64, 3, 3), **HALVING),
    "ConvTranspose-1d": lambda n: node(normal(1, 128, 100 * n), weights(128, 64, 16), strides=[8], pads=[4, 4]),
    "ConvTranspose-2x2": lambda n: node(image(n), weights(64, 32, 2, 2), strides=[2, 2]),
    "ConvTranspose-4x4": lambda n: node(image(n), weights(64, 32, 4, 4), strides=[2, 2], **SAME),
    "ConvTranspose-depthwise": lambda n: node(image(n), weights(64, 1, 4, 4), strides=[2, 2], group=64, **SAME),
    "DeformConv": lambda n: node(image(n, 32), weights(32, 32, 3, 3), image(n, 18), **SAME),
    **each("AveragePool LpPool MaxPool", lambda n: node(image(n), **HALVING)),
    **each("AveragePool-wide MaxPool-wide", lambda n: node(image(n), kernel_shape=[9, 9], pads=[4] * 4)),
    "MaxPool-indices": lambda n: node(image(n), outputs=2, **HALVING),
    "MaxUnpool": _unpooling,
    **each("GlobalAveragePool GlobalLpPool GlobalMaxPool", lambda n: node(image(n))),
    "AffineGrid": lambda n: node(normal(n, 2, 3), [n, 3, 224, 224]),
    **variants("GridSample", "cubic linear", lambda n, x: node(image(n), uniform(1, 28 * n, 56, 2, low=-1), mode=x)),
    "MaxRoiPool": lambda n: node(
        image(2), _boxes(30 * n, extent=44).then(lambda x: np.pad(x, [(0, 0), (1, 0)])), pooled_shape=[7, 7]
    ),
    "RoiAlign": lambda n: node(
        image(2), _boxes(30 * n, extent=44), integers(1, 30 * n), output_height=7, output_width=7, sampling_ratio=2
    ),
    **variants("Resize", "cubic linear nearest", lambda n, x: node(image(n), None, [1.0, 1, 2, 2], mode=x)),
    "Resize-antialias": lambda n: node(
        normal(n, 3, 480, 640), None, None, [n, 3, 224, 224], mode="linear", antialias=1
    ),
    "Resize-shrinking": lambda n: node(normal(n, 3, 480, 640), None, None, [n, 3, 224, 224], mode="linear"),
    "Upsample": lambda n: node(image(n), [1.0, 1, 2, 2], opset=9),
}

_PRODUCTS: dict[str, Row] = {
    "Attention": lambda n: node(*[normal(1, n, 512, 64)] * 3, opset=23),
    "Attention-causal": lambda n: node(*[normal(1, n, 512, 64)] * 3, is_causal=1, opset=23),
    "Attention-token": lambda n: node(normal(1, 16, 1, 64), *[normal(1, 4, 200 * n, 64)] * 2, opset=23),
    "Det": lambda n: node(normal(1000 * n, 3, 3)),
    "Det-wide": lambda n: node(normal(n, 32, 32).then(lambda x: x / 8 + np.eye(32, dtype=x.dtype))),
    "Einsum": lambda n: node(normal(n, 128, 8, 64), normal(n, 128, 8, 64), equation="bqhd,bkhd->bhqk"),
    "Gemm": lambda n: node(normal(16 * n, 1024), weights(1000, 1024), weights(1000), transB=1),
    "MatMul": lambda n: node(tokens(n), weights(768, 768)),
    "MatMul-attention": lambda n: _attention(n, "r = Identity(s)"),
    "MatMul-attention-masked": lambda n: _attention(
        n, "h = Shape<start = 2>(s)  z = Expand(low, h)  m = Trilu(z, one)  r = Add(s, m)"
    ),
    "MatMul-batched": lambda n: node(normal(4 * n, 128, 64), normal(4 * n, 64, 128)),
    "MatMul-long": lambda n: node(normal(16, 5000 * n), normal(5000 * n, 16)),
    "MatMul-tiny": lambda n: node(normal(5000 * n, 4, 4), normal(5000 * n, 4, 4)),
    "MatMul-vector": lambda n: node(normal(1, 768), weights(768, 768 * n)),
    "RotaryEmbedding": lambda n: node(normal(1, 12, 128 * n, 64), tokens(n, 32), tokens(n, 32), opset=23),
    "GRU": lambda n: _recurrent(n, 3),
    "LSTM": lambda n: _recurrent(n, 4),
    "LSTM-batched": lambda n: _recurrent(n, 4, batch=16, directions=2),
    "RNN": lambda n: _recurrent(n, 1),
    "ConvInteger": lambda n: node(octets(1, 64, 28 * n, 56), narrow_weights(64, 64, 3, 3), MIDDLE, **SAME),
    "DequantizeLinear": lambda n: node(octets(_LONG * n), STEP, MIDDLE),
    "DynamicQuantizeLinear": lambda n: node(tokens(n), outputs=3),
    "MatMulInteger": lambda n: node(octets(128 * n, 768), narrow_weights(768, 768), MIDDLE),
    "QLinearConv": lambda n: node(
        octets(1, 64, 28 * n, 56), STEP, MIDDLE, narrow_weights(64, 64, 3, 3), STEP, np.int8(0), 2.0, MIDDLE, **SAME
    ),
    "QLinearMatMul": lambda n: node(
        octets(128 * n, 768), STEP, MIDDLE, narrow_weights(768, 768), STEP, np.int8(0), 2.0, MIDDLE
    ),
    "QuantizeLinear": lambda n: node(image(n), STEP, MIDDLE),
}

_SIGNALS: dict[str, Row] = {
    **each("BlackmanWindow HammingWindow HannWindow", lambda n: node(fed(400 * n))),
    "DFT": lambda n: node(normal(20 * n, 512, 1)),
    "DFT-long": lambda n: node(normal(n, 2**16, 1)),  # at other long lengths, onnxruntime's answer is too rough
    "MelWeightMatrix": lambda n: node(fed(80), fed(400 * n), fed(16_000), fed(0.0), fed(8000.0)),
    "STFT": lambda n: node(normal(1, 16_000 * n, 1), 160, fixed(uniform(400))),
}

# Runtimes draw different numbers, so these cannot be compared.
RANDOM: dict[str, Row] = {
    **each("Bernoulli RandomNormalLike RandomUniformLike", lambda n: node(uniform(_LONG * n))),
    **each("RandomNormal RandomUniform", lambda n: node(shape=[_LONG * n])),
    "Multinomial": lambda n: node(normal(n, 32_000)),
}

_CONTROL: dict[str, Row] = {
    "If": lambda n: nodes(
        """y = If(c) <then_branch = a () => (float[?] p) { p = Relu(x) },
                      else_branch = b () => (float[?] q) { q = Neg(x) }>""",
        x=normal(_LONG * n),
        c=fed(True),
    ),
    "Loop-counted": lambda n: _steps(n, "Identity(on)"),
    "Loop-while": lambda n: _steps(n, "Less(s, limit)"),
    "Loop-appending": lambda n: nodes(
        """none = SequenceEmpty()
        all = Loop(count, go, none) <body = step (int64 i, bool on, seq(float[64]) h) => (bool more, seq(float[64]) o) {
            more = Identity(on)  k = Cast<to = 1>(i)  a = Add(x, k)  o = SequenceInsert(h, a)
        }>
        y = ConcatFromSequence<axis = 0>(all)""",
        x=normal(64),
        count=fed(50 * n),
        go=True,
    ),
    "Scan": lambda n: nodes(
        """last, y = Scan(start, x) <num_scan_inputs = 1,
            body = step (float[64] h, float[64] r) => (float[64] o, float[64] p) {
                a = MatMul(h, w)  b = Add(a, r)  o = Tanh(b)  p = Identity(o)
            }>""",
        start=normal(64),
        x=normal(100 * n, 64),
        w=weights(64, 64),
    ),
    "SequenceErase": lambda n: _sequence(n, "t = SequenceErase(s)"),
    "SequenceMap": lambda n: _sequence(
        n, "t = SequenceMap(s) <body = one (float[1, 4096] r) => (float[1, 4096] o) { o = Relu(r) }>"
    ),
}

STANDARD = _ELEMENTWISE | _MOVES | _INDEXING | _SUMS | _WINDOWS | _PRODUCTS | _SIGNALS | RANDOM | _CONTROL
