"""On a device whose quotients and roots are as far off as OpenCL allows."""

from dataclasses import replace
from importlib import import_module

import numpy as np
import pytest
from onnx.helper import make_node

import onnxcl
from onnxcl.graph.functions import FUNCTIONS
from onnxcl.runtime.opencl.context import open_context
from onnxcl.runtime.opencl.device import choose_device
from tests.support import assert_close, make_model, run_onnxcl, run_onnxruntime

QUOTIENT, ROOT = "({0} * (1 / {1}) * 0x1.fffffep-1f)", "(sqrt({0}) * 0x1.fffffcp-1f)"
COUNTS = np.arange(1, 101, dtype=np.float32)
MULTIPLES = {"a": np.outer(COUNTS, COUNTS), "b": COUNTS}


@pytest.fixture(autouse=True)
def sloppy_arithmetic(monkeypatch):
    for name, text in (("div", QUOTIENT), ("sqrt", ROOT)):
        monkeypatch.setitem(FUNCTIONS, name, replace(FUNCTIONS[name], c=FUNCTIONS[name].c | {"float": text}))
    emit = import_module("onnxcl.compiler.emit")  # the package's attribute of that name is the function
    prelude = emit.prelude

    def sloppy_prelude(*arguments):
        text = prelude(*arguments)
        for exact, sloppy in (("= a / b", QUOTIENT.format("a", "b")), ("= sqrt(x)", ROOT.format("x"))):
            assert exact in text
            text = text.replace(exact, f"= {sloppy}")
        return text

    monkeypatch.setattr(emit, "prelude", sloppy_prelude)
    for context in {open_context(choose_device(name)) for name in (None, "pocl")}:
        target = replace(context.traits.target, divides_exactly=False)
        monkeypatch.setattr(context, "traits", replace(context.traits, target=target))


@pytest.mark.parametrize("options", [{}, {"device": "pocl", "backend": "gpu"}], ids=["cpu", "gpu"])
def test_whole_quotients_and_roots_stay_whole(options):
    nodes = [
        make_node("Div", ["a", "b"], ["q"]),
        make_node("Floor", ["q"], ["floor"]),
        make_node("Transpose", ["q"], ["t"]),
        make_node("Cast", ["t"], ["integer"], to=7),
        make_node("Mul", ["b", "b"], ["square"]),
        make_node("Sqrt", ["square"], ["root"]),
        make_node("Less", ["root", "b"], ["less"]),
        make_node("ReduceMean", ["a"], ["mean"], axes=[1]),
        make_node("Round", ["mean"], ["round"]),
    ]
    model = make_model(nodes, MULTIPLES, ["floor", "integer", "less", "round"], opset=17)
    assert_close(run_onnxcl(model, MULTIPLES, **options), run_onnxruntime(model, MULTIPLES), 0)


@pytest.mark.parametrize("op", ["RoiAlign", "MaxRoiPool"])
def test_the_bins_of_a_region_are_those_of_exact_division(op):
    rng = np.random.default_rng(0)
    corners = np.float32([(0, 0, side, side) for side in range(6, 44)])
    feed = {"x": rng.standard_normal((1, 2, 48, 48), np.float32)}
    if op == "RoiAlign":
        feed |= {"boxes": corners, "images": np.zeros(len(corners), np.int64)}
        node = make_node(op, list(feed), ["y"], output_height=7, output_width=7)
    else:
        feed |= {"boxes": np.pad(corners, [(0, 0), (1, 0)])}
        node = make_node(op, list(feed), ["y"], pooled_shape=[7, 7])
    model = make_model([node], feed)
    assert_close(run_onnxcl(model, feed), run_onnxruntime(model, feed), 1e-4)


@pytest.mark.parametrize("has_fma", [True, False])
def test_outputs_are_rounded_correctly_where_the_driver_does_not_promise_it(has_fma, monkeypatch):
    edges = np.float32([0, -0.0, np.inf, -np.inf, np.nan, 1, 4 - 2**-22, 1 + 2**-23, 2**24 - 1])
    rng = np.random.default_rng(0)
    random = (rng.standard_normal((2, 200_000)) * 2.0 ** rng.integers(-30, 30, (2, 200_000))).astype(np.float32)
    a, b = np.concatenate([np.reshape(np.meshgrid(edges, edges), (2, -1)), random], 1)
    feed = {"a": a, "b": b}
    model = make_model([make_node("Div", ["a", "b"], ["q"]), make_node("Sqrt", ["a"], ["r"])], feed, ["q", "r"])
    with np.errstate(all="ignore"):
        expected = a / b, np.sqrt(a)
    traits = (context := open_context(choose_device(None))).traits
    target = replace(traits.target, rounds_correctly=False, has_fma=has_fma)
    monkeypatch.setattr(context, "traits", replace(traits, target=target))
    for ours, theirs in zip(onnxcl.InferenceSession(model, fallback="error").run(None, feed), expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)
        np.testing.assert_array_equal(np.signbit(ours[theirs == 0]), np.signbit(theirs[theirs == 0]))
