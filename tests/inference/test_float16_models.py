"""A model stored in float16 whose values leave a half's range on the way to results that do not."""

import numpy as np
import onnx
import onnx.parser
import pytest

from tests.support import assert_close, run_onnxcl, run_onnxruntime

X = np.random.default_rng(0).uniform(1, 2, (16, 64))
CONSTANTS = {
    "last": np.array([-1]),
    "huge": np.float32(-1e9),
    "eighth": np.float16(0.125),
    "large": (X.T * 400).astype(np.float16),
    "small": (X * 1e-4).astype(np.float16),
}
# The graph, and the size of its input.
CASES = {
    "a mean square": ("p = Mul(x, x)  m = ReduceMean(p, last)  s = Sqrt(m)  y = Div(x, s)", 300),
    "one that underflows": ("p = Mul(x, x)  m = ReduceMean(p, last)  s = Sqrt(m)  y = Div(x, s)", 1e-4),
    "a sum": ("s = ReduceSum(x, last)  y = Div(x, s)", 3000),
    "exponentials": ("e = Exp(x)  s = ReduceSum(e, last)  y = Div(e, s)", 15),
    "scores": ("t = Transpose(x)  a = MatMul(x, t)  b = Mul(a, eighth)  p = Softmax(b)  y = MatMul(p, x)", 40),
    "a layer": ("a = MatMul(x, large)  m = ReduceMax(a, last)  y = Div(a, m)", 100),
    "a product's side": ("p = Mul(x, x)  t = Transpose(small)  y = MatMul(p, t)", 512),
    "computed sides": ("p = Mul(x, x)  r = Reciprocal(p)  t = Transpose(r)  y = MatMul(p, t)", 4000),
    "attention's sides": (
        "v = Mul(x, x)  r = Reciprocal(v)  t = Transpose(r)  a = MatMul(v, t)  b = Mul(a, eighth)  p = Softmax(b)"
        "  w = MatMul(p, v)  y = Sqrt(w)",
        512,
    ),
    "a cast mask": (
        "w = Cast<to=1>(x)  m = Mul(w, huge)  h = Cast<to=10>(m)  a = Add(x, h)  y = Softmax(a)",
        1,
    ),
    "a later stage": ("p = Mul(x, x)  r = ReduceMax(x, last)  n = NonZero(r)  g = Gather(p, n)  y = Sqrt(g)", 300),
    "weights": ("p = Mul(small, small)  m = ReduceSum(p, last)  s = Sqrt(m)  n = Div(small, s)  y = Mul(x, n)", 1),
}
DEVICES = {
    "cpu": {},
    "gpu": {"device": "pocl", "backend": "gpu"},
    "tensor cores": {"device": "pocl", "backend": "gpu", "units": frozenset({"emulated"})},
}


def parsed(nodes, given="float16", result="float16"):
    header = f'<ir_version: 10, opset_import: ["" : 21]> g({given}[16, 64] x) => ({result}[] y)'
    model = onnx.parser.parse_model(f"{header} {{ {nodes} }}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in CONSTANTS.items())
    return model


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", CASES)
def test_intermediate_values_have_the_range_of_float32(case, device):
    nodes, size = CASES[case]
    model, feed = parsed(nodes), {"x": (X * size).astype(np.float16)}
    expected = run_onnxruntime(model, feed)
    assert np.isfinite(expected[0]).all() and expected[0].any()
    assert_close(run_onnxcl(model, feed, **DEVICES[device]), expected, 2e-3)


def test_a_cast_to_float16_still_rounds():
    x = (X * 40000).astype(np.float32)
    model = parsed("h = Cast<to=10>(x)  y = Cast<to=1>(h)", "float", "float")
    with np.errstate(over="ignore"):
        assert_close(run_onnxcl(model, {"x": x}), [x.astype(np.float16).astype(np.float32)], 0)
