import math

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto
from onnx.helper import make_node

import onnxcl
from onnxcl.tools.check.comparison import compare
from onnxcl.tools.check.tolerance import Tolerance
from tests.support import make_model

X = {"x": np.linspace(-2, 2, 12, dtype=np.float32).reshape(3, 4)}
PLAIN = Tolerance(1e-4, "")


def relu():
    return make_model([make_node("Relu", ["x"], ["y"])], X)


def test_a_right_model_passes_at_the_fp32_tolerance():
    report = onnxcl.check(relu(), X, fallback="error")
    assert report and report.ok
    assert (report.errors, report.tolerance, report.first_difference, report.fallback) == ({"y": 0}, 1e-4, None, ())
    assert "1e-04" in str(report) and "32 bits" in str(report)


def test_inputs_are_made_up_in_the_shapes_given():
    model = make_model([make_node("Reshape", ["x", "to"], ["y"])], X, constants={"to": [35]})
    assert onnxcl.check(model.SerializeToString(), shapes={"x": (5, 7)}).ok


def test_device_arrays_and_lists_are_inputs_too():
    assert onnxcl.check(relu(), {"x": onnxcl.to_device(X["x"])}).ok
    assert onnxcl.check(relu(), {"x": [[1, -2]]}).ok


def test_a_file_of_a_later_ir_version_than_onnxruntime_knows_is_checked(tmp_path):
    model = relu()
    model.ir_version = onnx.IR_VERSION
    onnx.save(model, tmp_path / "m.onnx")
    assert onnxcl.check(tmp_path / "m.onnx", X).ok


@pytest.mark.parametrize("place", [0, 2, 4])
def test_a_mismatch_names_the_first_node_that_differs(place, monkeypatch):
    def chain(slope):
        names = ["x", "a", "b", "c", "d", "e"]
        nodes = [
            make_node("LeakyRelu", [names[n]], [names[n + 1]], f"step{n}", alpha=slope if n == place else 0.9)
            for n in range(5)
        ]
        return make_model([*nodes, make_node("Abs", ["x"], ["side"]), make_node("Add", ["side", "e"], ["y"])], X)

    def miscompiled(model, **options):
        wrong = chain(0.1)
        del wrong.graph.output[:]
        wrong.graph.output.extend(model.graph.output)
        return onnxcl.InferenceSession(wrong, **options)

    monkeypatch.setattr("onnxcl.tools.check.cross_check.InferenceSession", miscompiled)
    report = onnxcl.check(chain(0.9), X)
    assert not report and report.first_difference == f"step{place}"
    assert report.errors["y"] == pytest.approx(2 * 0.9**4 * 0.8 / 4, rel=1e-5)
    assert "MISMATCH" in str(report) and f"LeakyRelu node 'step{place}'" in str(report)


def test_the_report_admits_that_fallback_nodes_prove_nothing():
    feed = {"x": np.array(["Ab", "c"], object)}
    model = make_model([make_node("StringNormalizer", ["x"], ["y"], "upper", locale="C")], feed)
    report = onnxcl.check(model, feed, fallback="allow")
    assert report.ok and report.fallback == ("upper",)
    assert "compared with itself" in str(report)


def test_a_sequence_output_is_checked():
    assert onnxcl.check(make_model([make_node("SequenceConstruct", ["x", "x"], ["y"])], X), X, fallback="allow").ok


def test_a_model_that_onnxruntime_cannot_run_is_an_error():
    feed = {"x": X["x"].astype(ml_dtypes.bfloat16)}
    with pytest.raises(onnxcl.UnsupportedError, match="onnxruntime cannot run this model"):
        onnxcl.check(make_model([make_node("Relu", ["x"], ["y"])], feed), feed)


def test_agreeing_only_on_nan_is_pointed_out():
    report = onnxcl.check(make_model([make_node("Sqrt", ["x"], ["y"])], X), {"x": -np.ones((1, 2), np.float32)})
    assert report.ok and "no finite value" in str(report)


STEP = {"s": np.float32(0.1)}


@pytest.mark.parametrize(
    ("nodes", "constants", "tolerance", "word"),
    [
        ([make_node("Cast", ["x"], ["y"], to=TensorProto.FLOAT16)], {}, 1e-2, "float16"),
        ([make_node("Cast", ["x"], ["y"], to=TensorProto.BFLOAT16)], {}, 5e-2, "bfloat16"),
        ([make_node("QuantizeLinear", ["x", "s"], ["y"])], STEP, 5e-2, "quantised"),
        (
            [make_node("DequantizeLinear", ["w", "s"], ["v"]), make_node("Mul", ["x", "v"], ["y"])],
            {"w": np.arange(4, dtype=np.int8), **STEP},
            1e-4,
            "32 bits",
        ),
        (
            [make_node("Cast", ["w"], ["v"], to=TensorProto.FLOAT), make_node("Mul", ["x", "v"], ["y"])],
            {"w": np.arange(4, dtype=np.float16)},
            1e-4,
            "32 bits",
        ),
    ],
)
def test_only_narrow_arithmetic_loosens_the_tolerance(nodes, constants, tolerance, word):
    report = onnxcl.check(make_model(nodes, X, constants=constants), X)
    assert report.ok and report.tolerance == tolerance and word in report.tolerance_reason


@pytest.mark.parametrize(
    ("actual", "expected", "error", "problem"),
    [
        ([1.0, 100.005], [1.0, 100.0], 5e-5, None),
        ([1.02, 100.0], [1.0, 100.0], 2e-4, "off by 0.02"),
        ([math.nan, math.inf, 1], [math.nan, math.inf, 1], 0, None),
        ([math.nan, 1], [1.0, 1], math.inf, "NaN"),
        ([1.0, 1], [math.nan, 1], math.inf, "NaN"),
        ([-math.inf], [math.inf], math.inf, "infinity"),
        ([math.inf, 2], [math.inf, 1], 1, "off by 1"),
        ([1e-9], [0.0], math.inf, "off by"),
        (np.float32([0]), np.float32([1e-40]), 0, None),
        ([], [], 0, None),
        ([[1.0]], [1.0], math.inf, "shape (1, 1)"),
        (np.float32([1]), [1.0], math.inf, "type float32"),
        ([2**60 + 1], [2**60], 2**-60, "1 of 1"),
        (np.uint8([0, 200]), np.uint8([2, 200]), 0.01, "1 of 2"),
        ([True, False], [True, True], 1, "1 of 2"),
        (["a", "b"], np.array(["a", "b"], object), 0, None),
        (["a", "b"], ["a", "c"], math.inf, "1 of 2"),
    ],
)
def test_tensors_are_compared_soundly(actual, expected, error, problem):
    found = compare(np.array(actual), np.array(expected), PLAIN)
    assert found.error == pytest.approx(error, rel=1e-9, abs=0)
    assert problem in found.problem if problem else found.problem is None


def test_sequences_maps_and_optionals_are_compared_item_by_item():
    one, two = np.ones(2), np.full(2, 2.0)
    assert compare([one, one], [one, two], PLAIN).problem.startswith("item 1")
    assert "1 items instead of 2" in compare([one], [one, one], PLAIN).problem
    assert compare([{"a": 1.0, "b": 2.0}], [{"b": 2.0, "a": 1.0}], PLAIN).problem is None
    assert compare({"a": 1.0}, {"a": 2.0}, PLAIN).error == 0.5
    assert compare({"a": 1.0}, {"b": 1.0}, PLAIN).problem
    assert compare(None, None, PLAIN).problem is None
    assert compare(None, one, PLAIN).problem


def test_a_quantised_model_may_miss_a_step_but_not_an_index():
    quantised = Tolerance(5e-2, "", is_quantised=True)
    assert compare(np.uint8([199]), np.uint8([200]), quantised).problem is None
    assert compare(np.int64([199]), np.int64([200]), quantised).problem
