"""Which models may have their batches split. onnxruntime on the parts of a batch says what is true."""

import numpy as np
import pytest
from onnx import TensorProto
from onnx.helper import make_node

from onnxcl.engine.source import open_source
from onnxcl.inference.row_independence import RowIndependence
from tests.support import make_model, run_onnxruntime

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((4, 4, 6)).astype(np.float32)
CONSTANTS = {
    **{name: np.array([value]) for name, value in {"zero": 0, "one": 1, "two": 2, "back": -1}.items()},
    **{"end": np.array([2**31 - 1]), "start": np.array([-(2**31)]), "first": np.array(0), "step": np.array(1)},
    **{"flat": np.array([-1, 6]), "whole": np.array([-1, 4, 6]), "wide": np.array([24, -1])},
    **{"pairs": np.array([-1, 2]), "heads": np.array([-1, 2, 6]), "shift": np.array([1, 0, 0, -1, 0, 0])},
    "w": RANDOM.standard_normal((6, 6)).astype(np.float32),
    "kernel": RANDOM.standard_normal((2, 4, 3)).astype(np.float32),
    "gates": RANDOM.standard_normal((1, 24, 6)).astype(np.float32),
}


def chain(*steps):
    """Each step is an operator, its inputs and its attributes. `_` is the result of the step before."""
    nodes, last = [], "x"
    for n, (op, inputs, *attributes) in enumerate(steps):
        outputs = [f"v{n}" if n < len(steps) - 1 else "y"]
        outputs += [f"v{n}.{k}" for k in range({"TopK": 1, "DynamicQuantizeLinear": 2}.get(op, 0))]
        names = [last if name == "_" else name for name in inputs.split()]
        nodes.append(make_node(op, names, outputs, **(attributes[0] if attributes else {})))
        last = outputs[0]
    return make_model(nodes, {"x": X}, constants=CONSTANTS)


SWAP = ("Transpose", "_", {"perm": [1, 0, 2]})
LSTM = [("LSTM", "_ gates gates", {"hidden_size": 6}), ("Squeeze", "_ one")]
NUMBERS = [("Shape", "x", {"end": 1}), ("Squeeze", "_"), ("Range", "first _ step")]
INDEPENDENT = {
    "softmax": [("Softmax", "x", {"axis": 1})],
    "convolution": [("Conv", "x kernel", {"pads": [1, 1]})],
    "flattened product": [("Reshape", "x flat"), ("MatMul", "_ w"), ("Reshape", "_ whole")],
    "heads in the batch": [("Reshape", "x heads"), ("Softmax", "_", {"axis": 1}), ("Reshape", "_ whole")],
    "attention": [("Transpose", "x", {"perm": [0, 2, 1]}), ("MatMul", "x _"), ("Softmax", "_"), ("MatMul", "_ x")],
    "recurrence in time": [SWAP, *LSTM, SWAP],
    "sort": [("TopK", "x two")],
    "own elements": [("ArgMax", "x", {"axis": 1}), ("GatherElements", "x _", {"axis": 1})],
    "slice to the end": [("Slice", "x zero end zero")],
    "filled": [("Shape", "x"), ("ConstantOfShape", "_"), ("Add", "x _")],
}
COUPLED = {
    "softmax": [("Softmax", "x", {"axis": 0})],
    "mean": [("ReduceMean", "x zero"), ("Sub", "x _")],
    "dynamic quantisation": [("DynamicQuantizeLinear", "x")],
    "running sum": [("CumSum", "x first")],
    "reversed": [("Slice", "x back start zero back")],
    "shifted": [("Pad", "x shift")],
    "first row": [("Gather", "x zero"), ("Add", "x _")],
    "recurrence in rows": [*LSTM],
    "sort": [("Shape", "x", {"end": 1}), ("TopK", "x _", {"axis": 0})],
    "shuffled by a reshape": [("Reshape", "x wide"), ("Transpose", "_")],
    "shuffled by a transpose": [SWAP, ("Reshape", "_ whole")],
    "position": NUMBERS,
    "count": [("Shape", "x", {"end": 1}), ("Cast", "_", {"to": TensorProto.FLOAT}), ("Div", "x _")],
    "numbers out of order": [*NUMBERS, ("Tile", "_ two"), ("Reshape", "_ pairs"), ("Gather", "x _")],
    "numbers cut short": [*NUMBERS, ("Cast", "_", {"to": 9}), ("Cast", "_", {"to": 7}), ("Gather", "x _")],
    "triangle": [("Flatten", "x"), ("Trilu", "_")],
    "pairs": [("Flatten", "x"), ("Transpose", "_"), ("MatMul", "v0 _"), ("MatMul", "_ v0")],
}


def is_splittable(model):
    whole, *halves = (run_onnxruntime(model, {"x": x})[0] for x in (X, X[:2], X[2:]))
    return np.allclose(whole, np.concatenate(halves), atol=1e-5)


def coupling(model):
    return RowIndependence(open_source(model)).coupling({"x": X}, ["x"])


@pytest.mark.parametrize("name", INDEPENDENT)
def test_independent_rows_are_recognised(name):
    model = chain(*INDEPENDENT[name])
    assert is_splittable(model) and coupling(model) is None


@pytest.mark.parametrize("name", COUPLED)
def test_coupled_rows_are_never_taken_for_independent(name):
    model = chain(*COUPLED[name])
    assert not is_splittable(model) and coupling(model) is not None


def test_the_node_that_couples_them_is_named():
    found = coupling(chain(*COUPLED["mean"]))
    assert found.is_certain and "ReduceMean node 'v0'" in found.cause


def test_one_row_must_be_treated_as_several_are():
    assert coupling(chain(("Squeeze", "x"))) is not None


def test_the_answer_is_for_the_other_sizes_that_were_given():
    nodes = [make_node("Reshape", ["x", "flat"], ["v"]), make_node("Softmax", ["v"], ["s"])]
    nodes += [make_node("Shape", ["x"], ["shape"]), make_node("Reshape", ["s", "shape"], ["y"])]
    rows = RowIndependence(open_source(make_model(nodes, {"x": X}, constants=CONSTANTS)))
    assert rows.coupling({"x": X}, ["x"]) is None and rows.coupling({"x": X[:, :3, :3]}, ["x"]) is not None


def test_rows_are_not_followed_through_the_fallback():
    found = coupling(chain(("Cast", "x", {"to": TensorProto.STRING})))
    assert not found.is_certain and "Cast node 'y'" in found.cause
