"""Small valid models to mutate: ONNX's node tests, and a few whose structure those lack."""

import importlib
import warnings
from typing import NamedTuple

import numpy as np
import onnx
import onnx.parser
from onnx.backend.test.case import node as node_tests

_MOST_BYTES = 2**15
_HEAD = '<ir_version: 10, opset_import: ["": 18, "local": 1, "com.microsoft": 1]>'
_TEXTS = {
    "network": """g (float[n,3,8,8] x) => (float[n,m] y)
        <float[2,3,1,1] w = {1,2,3,4,5,6}, float[2] s = {1,2}, float[2,3] d = {1,-2,3,0,1,2}> {
        c = Conv<strides = [1,2], pads = [1,0,1,0]>(x, w, s)
        b = BatchNormalization(c, s, s, s, s)
        r = Relu(b)
        p = MaxPool<kernel_shape = [2,2]>(r)
        a = GlobalAveragePool(p)
        f = Flatten(a)
        m = Gemm(f, d)
        y = Softmax(m) }""",
    "shapes": """g (float[n,4,6] x, int64[k] i) => (float[a,b] y, int64[c,d] z)
        <int64[1] first = {0}, int64[1] one = {1}, int64[1] rest = {-1}, float zero = {0}> {
        s = Shape(x)
        n = Slice(s, first, one)
        t = Concat<axis = 0>(n, rest)
        p = Transpose<perm = [0,2,1]>(x)
        r = Reshape(p, t)
        y = Gather<axis = 1>(r, i)
        m = Greater(y, zero)
        z = NonZero(m) }""",
    "functions": """g (float[n,4] x) => (float[n,4] y) { a = local.Outer<slope = 0.5>(x) y = local.Inner(a, x) }
        <domain: "local", opset_import: ["": 18, "local": 1]> Outer <slope> (a) => (c) {
            b = LeakyRelu<alpha: float = @slope>(a) c = local.Inner(b, a) }
        <domain: "local", opset_import: ["": 18]> Inner <by: float = 2.0> (a, b) => (d) {
            k = Constant<value = float[4] {1,2,3,4}>() e = Elu<alpha: float = @by>(a) c = Mul(e, k) d = Add(c, b) }""",
    "branches": """g (float[n,4] x) => (float[n,4] y, float[t,n,4] z)
        <int64 turns = {3}, bool go = {1}, float limit = {2}> {
        y, z = Loop(turns, go, x) <body = b (int64 i, bool c, float[n,4] v) => (bool d, float[n,4] w, float[n,4] u) {
            d = Identity(c)
            m = ReduceMax<keepdims = 0>(v)
            l = Less(m, limit)
            w = If(l) <then_branch = t () => (float[n,4] p) { p = Add(v, v) },
                       else_branch = e () => (float[n,4] q) { q = Sub(v, x) }>
            u = Neg(w) }> }""",
    "counted": """g (float[n,4] x) => (float[4] y, float[t,4] z)
        <int64 turns = {2}, bool go = {1}, float[4] h = {0,1,2,3}> {
        y, z = Loop(turns, go, h) <body = b (int64 i, bool c, float[4] v) => (bool d, float[4] w, float[4] u) {
            d = Identity(c) r = Gather(x, i) s = Add(r, v) w = Tanh(s) u = Identity(w) }> }""",
    "fallback": """g (float[n,4] x) => (float[n,n] y) {
        a = Abs(x)
        d = com.microsoft.CDist<metric = "sqeuclidean">(a, x)
        u = com.microsoft.Trilu<upper = 0>(d)
        y = Add(u, d) }""",
    "fused": """g (float[n,4] x) => (float[n,4] y) <float[4] b = {1,2,3,4}> {
        a = Abs(x)
        g = com.microsoft.BiasGelu(a, b)
        s, m = com.microsoft.SkipLayerNormalization<epsilon = 0.01>(g, x, b)
        y = Add(s, g) }""",
}


class Seed(NamedTuple):
    name: str
    model: bytes
    feed: dict


def own_seeds():
    feed = {"x": None, "i": np.array([0, -1, 5])}
    for name, text in _TEXTS.items():
        model = onnx.parser.parse_model(_HEAD + text)
        shape = [dim.dim_value or 2 for dim in model.graph.input[0].type.tensor_type.shape.dim]
        feed["x"] = np.random.default_rng(0).standard_normal(shape, np.float32)
        yield Seed(name, model.SerializeToString(), {value.name: feed[value.name] for value in model.graph.input})


def load_families(modules=None):
    """Lists of seeds, one for each operator. Making all of ONNX's cases is slow, so `modules` may name a few."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # some expected values overflow on purpose
        if modules is None:
            cases = node_tests.collect_testcases(None)
        else:
            for module in modules:
                importlib.import_module(f"{node_tests.__name__}.{module}")
            prefixes = tuple(f"test_{module.rstrip('_')}" for module in modules)
            cases = [case for case in node_tests._NodeTestCases if case.name.startswith(prefixes)]
    families = {}
    for case in sorted(cases, key=lambda case: case.name):
        inputs = [onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in case.data_sets[0][0]]
        inputs = [np.asarray(x) if isinstance(x, np.generic) else x for x in inputs]
        graph = case.model.graph
        if len(graph.node) <= 12 and case.model.ByteSize() + sum(getattr(x, "nbytes", 0) for x in inputs) < _MOST_BYTES:
            feed = {value.name: x for value, x in zip(graph.input, inputs, strict=True)}
            family = "expanded" if "expanded" in case.name else graph.node[-1].op_type
            families.setdefault(family, []).append(Seed(case.name, case.model.SerializeToString(), feed))
    # Structure gets a sixth of the mutants.
    return [*families.values(), *[list(own_seeds())] * max(len(families) // 5, 1)]
