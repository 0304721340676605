"""What `check` says of models that magnify rounding. Faults are put into the models that it gives the device."""

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx import TensorProto
from onnx.helper import make_node
from onnx.reference import ReferenceEvaluator

import onnxcl
from onnxcl.tools.check.reference import Reference
from onnxcl.tools.check.sensitivity import ROUNDINGS, rounded, spread_of
from tests.support import make_model

RANDOM = np.random.default_rng(0)
X = {"x": RANDOM.standard_normal((4096, 64)).astype(np.float32)}


def oscillator(gain):
    nodes = [
        make_node("LeakyRelu", ["x"], ["a"], "leak", alpha=0.5),
        make_node("Tanh", ["a"], ["b"], "squash"),
        make_node("Mul", ["b", "gain"], ["phase"], "scale"),
        make_node("Sin", ["phase"], ["y"], "sine"),
    ]
    return make_model(nodes, X, constants={"gain": np.float32(gain)})


def quantised_layers():
    nodes, constants, x = [], {}, "x"
    for n in range(8):
        constants[f"w{n}"] = RANDOM.integers(-127, 128, (64, 64), np.int8)
        nodes += [
            make_node("LayerNormalization", [x, "ones"], [f"n{n}"]),
            make_node("DynamicQuantizeLinear", [f"n{n}"], [f"q{n}", f"s{n}", f"z{n}"]),
            make_node("MatMulInteger", [f"q{n}", f"w{n}", f"z{n}"], [f"i{n}"]),
            make_node("Cast", [f"i{n}"], [f"f{n}"], to=TensorProto.FLOAT),
            make_node("Mul", [f"f{n}", f"s{n}"], [f"m{n}"]),
            make_node("Mul", [f"m{n}", "step"], [f"p{n}"]),
            make_node("Tanh", [f"p{n}"], [x := f"x{n}"]),
        ]
    return make_model(nodes, X, [x], constants | {"step": np.float32(0.005), "ones": np.ones(64, np.float32)})


def spoil_leak(monkeypatch, alpha, when=lambda graph: True):
    def open_spoilt(model, **options):
        model = onnx.ModelProto.FromString(model.SerializeToString())
        for node in model.graph.node:
            if node.name == "leak" and when(model.graph):
                node.attribute[0].f = alpha
        return onnxcl.InferenceSession(model, **options)

    monkeypatch.setattr("onnxcl.tools.check.cross_check.InferenceSession", open_spoilt)


def is_fused(graph):
    return any("a" in node.output for node in graph.node) and all(value.name != "a" for value in graph.output)


@pytest.mark.parametrize("model", [oscillator(1e5), quantised_layers()], ids=["sine", "quantised"])
def test_a_model_that_magnifies_rounding_passes_within_its_own_sensitivity(model):
    report = onnxcl.check(model, X, fallback="error")
    ((name, error),) = report.errors.items()
    assert report.ok and report.first_difference is None and "is sensitive" in str(report)
    assert report.tolerance < error < 3 * report.sensitivity[name]


def test_a_wrong_node_cannot_hide_behind_sensitivity(monkeypatch):
    spoil_leak(monkeypatch, 0.501)
    report = onnxcl.check(oscillator(1e8), X)
    assert not report.ok and report.first_difference == "leak" and not report.sensitivity


def test_a_wrong_fusion_is_named_although_each_node_is_right_alone(monkeypatch):
    spoil_leak(monkeypatch, 0.6, is_fused)
    report = onnxcl.check(oscillator(1e3), X)
    assert not report.ok and report.first_difference == "squash" and "fusion" in str(report)


def test_a_node_that_only_magnifies_an_error_is_not_blamed(monkeypatch):
    spoil_leak(monkeypatch, 0.50005)
    report = onnxcl.check(oscillator(100), X)
    assert not report.ok and report.first_difference is None and "'sine' magnifies" in str(report)


def test_a_size_that_rounding_moves_does_not_excuse_any_size(monkeypatch):
    nodes = [
        make_node("LeakyRelu", ["x"], ["a"], "leak", alpha=0.5),
        make_node("Greater", ["a", "edge"], ["above"]),
        make_node("NonZero", ["above"], ["y"]),
    ]
    spoil_leak(monkeypatch, 50, is_fused)
    assert not onnxcl.check(make_model(nodes, X, constants={"edge": X["x"].min() / 2}), X).ok


def test_the_nodes_of_a_branch_are_checked_one_by_one():
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 21]>
        g (int64[64] i, bool c) => (bfloat16[64, 64] y) <float gain = {1e6}> {
            z = If (c) <
                then_branch = a () => (float[64, 64] s) { e = Gather(w, i)  t = Tanh(e)  p = Mul(t, gain)  s = Sin(p) },
                else_branch = b () => (float[64, 64] v) { v = Gather(w, i) }>
            y = Cast <to = 16> (z)
        }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(X["x"], "w"))
    report = onnxcl.check(model, {"i": np.arange(64), "c": np.array(True)}, fallback="error")
    assert report.ok and "y" in report.sensitivity


def test_random_numbers_are_not_taken_for_sensitivity():
    nodes = [make_node("RandomNormalLike", ["x"], ["noise"], "draw"), make_node("Add", ["x", "noise"], ["y"])]
    report = onnxcl.check(make_model(nodes, X), X)
    assert not report.ok and report.first_difference == "draw" and "random numbers" in str(report)


def test_one_flipped_value_does_not_excuse_many():
    expected = np.zeros(100, np.int64)
    expected[0] = 1
    spread = spread_of([np.roll(expected, 1)], expected)
    assert spread.covers(np.roll(expected, 2), expected) and not spread.covers(1 - expected, expected)


@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_rounding_moves_only_the_last_bits_of_numbers_that_use_them(rounding):
    plain = np.float32([0, -0.0, 1, -3, 0.25, np.inf, np.nan])
    assert rounded(plain, rounding).tobytes() == plain.tobytes()
    assert np.isfinite(rounded(np.array(np.finfo(np.float32).min), rounding))
    once = rounded(X["x"], rounding)
    assert 0 < np.abs(once / X["x"] - 1).max() < 2**-19 and np.array_equal(rounded(once, rounding), once)


@pytest.mark.parametrize("first", [np.uint8, np.int8])
@pytest.mark.parametrize("op", ["MatMulInteger", "ConvInteger", "QLinearMatMul", "QLinearConv"])
def test_the_reference_for_integer_products_does_not_saturate(op, first):
    shapes = [(1, 32, 3, 3), (4, 32, 1, 1)] if "Conv" in op else [(3, 32), (32, 4)]
    feed = {"x": np.full(shapes[0], np.iinfo(first).max, first)}
    constants = {"w": RANDOM.integers(100, 128, shapes[1], np.int8), "zero": first(3), "none": np.int8(0)}
    constants |= {"one": np.float32(1), "wide": np.float32(8192)}
    inputs = ["x", "w", "zero"] if "Integer" in op else ["x", "one", "zero", "w", "one", "none", "wide", "zero"]
    model = make_model([make_node(op, inputs, ["y"])], feed, constants=constants)
    (expected,) = ReferenceEvaluator(model).run(None, feed)
    np.testing.assert_array_equal(Reference(model).run(feed, {"y": expected})["y"], expected, strict=True)
