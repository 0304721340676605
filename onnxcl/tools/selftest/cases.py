"""The models, in ONNX's text form. Inputs and weights are drawn at random, and an int64 lies between 0 and 99."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from onnxcl.graph.tiles import DIRECT, FMA, SUB_GROUP


@dataclass(frozen=True)
class Case:
    graph: str  # its inputs whose names begin with "w" become weights
    sizes: tuple[Mapping[str, int], ...] = ({},)  # of the open axes, for each call
    precision: str = "fp32"
    gradients: str | None = None  # with it, the model is trained: it gives d{name} for each weight
    opset: int = 18
    needs_new_process: bool = False
    unit: str | None = None  # of its products. A device that has no use for that family takes its usual ones
    donated: tuple[str, ...] = ()


_GRAPHS = {
    "elementwise": """(float[37, 50] x, float[50] w) => (a, b, c) {
        t = Mul(x, w)  e = Erf(t)  s = Sigmoid(x)  h = Tanh(x)  n = Sin(x)  a = Sum(e, s, h, n)
        p = Exp(x)  q = Sqrt(p)  r = Div(x, q)  l = Log(s)  b = Add(r, l)
        positive = Greater(x, w)  c = Where(positive, x, w)
    }""",
    "integers": """(int64[9, 31] i, int64[31] j) => (a, b, c) <int64 large = {4294967311}, int64 seven = {7}> {
        m = Mul(i, large)  s = Sub(m, j)  a = Div(s, seven)  b = Mod(s, seven)
        narrow = Cast<to=3>(i)  c = Transpose(narrow)
    }""",
    "exact quotients": """(int64[100, 1] i, int64[100] j) => (a, b) <int64 one = {1}> {
        k = Add(j, one)  m = Mul(i, k)  multiple = Cast<to=1>(m)  divisor = Cast<to=1>(k)  q = Div(multiple, divisor)
        a = Cast<to=7>(q)  square = Mul(divisor, divisor)  root = Sqrt(square)  b = Equal(root, divisor)
    }""",
    "float16 tensors": "(float[37, 50] x) => (h, y) { h = Cast<to=10>(x)  a = Abs(h)  y = Cast<to=1>(a) }",
    "products": """(float[200, 136] x, float[136, 264] w, float[264] wb, float[3, 33, 70] p, float[3, 70, 45] q,
            float[1, 1024] v, float[1024, 100] wv) => (a, b, c) {
        g = Gemm(x, w, wb)  a = Relu(g)  b = MatMul(p, q)  c = MatMul(v, wv)
    }""",
    "a large product": "(float[2048, 768] x, float[768, 2048] w) => (y) { y = MatMul(x, w) }",
    "convolutions": """(float[2, 3, 45, 45] x, float[32, 3, 5, 5] w1, float[32] wb, float[64, 16, 3, 3] w2,
            float[64, 16, 2, 2] w3) => (y) {
        a = Conv<strides=[2, 2], pads=[2, 2, 2, 2]>(x, w1, wb)  b = Relu(a)
        c = Conv<group=2, dilations=[2, 2]>(b, w2)  y = ConvTranspose<strides=[2, 2]>(c, w3)
    }""",
    "Winograd": """(float[8, 256, 28, 28] x, float[256, 256, 3, 3] w) => (y) {
        a = Conv<pads=[1, 1, 1, 1]>(x, w)  y = Relu(a)
    }""",
    "Winograd with outliers": """(float[2, 64, 56, 56] x, float[64, 64, 3, 3] w) => (y)
            <float rare = {4}, float huge = {1e20}> {
        is_rare = Greater(x, rare)  spoilt = Where(is_rare, huge, x)  a = Conv<pads=[1, 1, 1, 1]>(spoilt, w)
        far = Sqrt(huge)  size = Abs(a)  is_clean = Less(size, far)  y = Where(is_clean, a, x)
    }""",
    "depthwise and pooling": """(float[2, 24, 19, 19] x, float[24, 1, 3, 3] w) => (a, b) {
        c = Conv<group=24, pads=[1, 1, 1, 1]>(x, w)
        a = MaxPool<kernel_shape=[3, 3], strides=[2, 2]>(c)  b = AveragePool<kernel_shape=[2, 2], pads=[1, 1, 0, 0]>(c)
    }""",
    "reductions": """(float[70, 333] x, float[333] w, float[300000] v) => (a, b, c, d, e) <int64[1] first = {0}> {
        a = Softmax(x)  b = LayerNormalization(x, w)  c = ReduceMean(x, first)  d = ArgMax<axis=1>(x)  e = ReduceL1(v)
    }""",
    "gathers and scatters": """(float[100, 24] x, int64[300] i, int64[60, 24] j, float[60, 24] u) => (a, b, c, d) {
        a = Gather(x, i)  b = GatherElements(x, j)
        c = ScatterElements(x, j, u)  d = ScatterElements<reduction="add">(x, j, u)
    }""",
    "sorting and counting": """(float[6, 200] x) => (a, b, c, d) <int64[1] k = {20}, int64 axis = {1}> {
        a, b = TopK(x, k)  c = CumSum(x, axis)  r = Relu(x)  d = NonZero(r)
    }""",
    "detections": """(float[1, 300, 4] boxes, float[1, 3, 300] scores) => (y)
            <int64[1] most = {40}, float[1] overlap = {0.3}> {
        y = NonMaxSuppression(boxes, scores, most, overlap)
    }""",
    "changing sizes": """(float[n, t, 48] x, float[48, 80] w) => (b, c) {
        a = MatMul(x, w)  b = Softmax<axis=1>(a)  c = Concat<axis=2>(a, x)
    }""",
    "a loop": """(float[25, 4, 32] x, float[1, 256, 32] w, float[1, 256, 64] wr) => (y, h) {
        y, h = LSTM<hidden_size=64>(x, w, wr)
    }""",
    "attention": """(float[2, 4, 96, 64] q, float[2, 4, 64, 96] k, float[2, 4, 96, 64] v) => (y)
            <float scale = {0.125}> {
        s = MatMul(q, k)  t = Mul(s, scale)  p = Softmax(t)  y = MatMul(p, v)
    }""",
    "causal attention": """(float[2, 4, 70, 40] q, float[2, 2, 70, 40] k, float[2, 2, 70, 24] v) => (y) {
        y = Attention<is_causal=1>(q, k, v)
    }""",
    "packed weights": """(float[1, 512] v, float[40, 512] x, uint8[200, 16, 16] w, float[200, 16] ws) => (a, b, c) {
        a = com.microsoft.MatMulNBits<K=512, N=200, block_size=32, bits=4>(v, w, ws)
        b = com.microsoft.MatMulNBits<K=512, N=200, block_size=32, bits=4>(x, w, ws)
        signs = Sign(x)
        c = com.microsoft.MatMulNBits<K=512, N=200, block_size=32, bits=4, accuracy_level=4>(signs, w, ws)
    }""",
    "integer products": """(uint8[70, 300] x, uint8[300, 90] w, uint8[2, 24, 15, 15] i, uint8[40, 24, 3, 3] wi)
            => (a, b) <uint8 zero = {131}> {
        a = MatMulInteger(x, w, zero, zero)  b = ConvInteger<pads=[1, 1, 1, 1]>(i, wi, zero)
    }""",
    "a KV cache": """(float[2, 6, 1, 64] q, float[2, 2, 1, 64] k, float[2, 2, 1, 64] v, float[2, 2, t, 64] keys,
            float[2, 2, t, 64] values) => (y, a, b) {
        y, a, b = Attention(q, k, v, "", keys, values)
    }""",
    "a network": """(float[8, 64, 16, 16] x, float[128, 64, 3, 3] w1, float[128, 128, 1, 1] w2, float[128, 16] w3)
            => (y) {
        a = Conv<pads=[1, 1, 1, 1]>(x, w1)  b = Relu(a)  c = Conv(b, w2)  d = Add(b, c)
        e = GlobalAveragePool(d)  f = Flatten(e)  y = MatMul(f, w3)
    }""",
    "training": """(float[8, 32, 12, 12] x, float[64, 32, 3, 3] w1, float[32, 64, 3, 3] w2) => (y) {
        a = Conv<pads=[1, 1, 1, 1]>(x, w1)  h = Tanh(a)  y = Conv<pads=[1, 1, 1, 1]>(h, w2)
    }""",
    "a large transfer": "(float[6000011] x) => (y) { y = Neg(x) }",
}
# onnxruntime does not differentiate, so the gradients of the mean squared error are written out for it.
_GRADIENTS = """(x, target, w1, w2) => (dw1, dw2) <float one = {1}> {
    a = Conv<pads=[1, 1, 1, 1]>(x, w1)  h = Tanh(a)  y = Conv<pads=[1, 1, 1, 1]>(h, w2)
    miss = Sub(y, target)  twice = Add(miss, miss)  size = Size(y)  count = Cast<to=1>(size)  dy = Div(twice, count)
    dh = ConvTranspose<pads=[1, 1, 1, 1]>(dy, w2)  square = Mul(h, h)  slope = Sub(one, square)  da = Mul(dh, slope)
    ht = Transpose<perm=[1, 0, 2, 3]>(h)  dyt = Transpose<perm=[1, 0, 2, 3]>(dy)
    xt = Transpose<perm=[1, 0, 2, 3]>(x)  dat = Transpose<perm=[1, 0, 2, 3]>(da)
    c2 = Conv<pads=[1, 1, 1, 1]>(ht, dyt)  dw2 = Transpose<perm=[1, 0, 2, 3]>(c2)
    c1 = Conv<pads=[1, 1, 1, 1]>(xt, dat)  dw1 = Transpose<perm=[1, 0, 2, 3]>(c1)
}"""
_SIZES = ({"n": 2, "t": 20}, {"n": 3, "t": 37}, {"n": 5, "t": 130}, {"n": 2, "t": 9})

CASES = {name: Case(graph) for name, graph in _GRAPHS.items()}
CASES["changing sizes"] = Case(_GRAPHS["changing sizes"], sizes=_SIZES)
CASES["causal attention"] = Case(_GRAPHS["causal attention"], opset=23)
CASES["a KV cache"] = Case(_GRAPHS["a KV cache"], ({"t": 700}, {"t": 3}), opset=23, donated=("keys", "values"))
CASES["training"] = Case(_GRAPHS["training"], gradients=_GRADIENTS)
for _precision in ("tf32", "fp16"):
    for _name in ("products", "a large product", "attention", "a network"):
        CASES[f"{_name} in {_precision}"] = replace(CASES[_name], precision=_precision)
for _name, _unit in (("local memory", FMA), ("no local memory", DIRECT), ("sub-groups", SUB_GROUP)):
    for _precision in ("fp32", "fp16"):
        CASES[f"{_name} in {_precision}"] = replace(CASES["convolutions"], precision=_precision, unit=_unit)
CASES["a network in bf16"] = replace(CASES["a network"], precision="bf16")
for _precision in ("tf32", "fp16", "bf16"):
    CASES[f"training in {_precision}"] = replace(CASES["training"], precision=_precision)
CASES["cached binaries"] = replace(CASES["a network"], needs_new_process=True)
