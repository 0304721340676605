"""Many independent nodes as one model, because building a model costs far more than running it."""

from dataclasses import dataclass

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from onnxcl.graph.dims import recording, size_symbol
from onnxcl.graph.primitives import Spec
from onnxcl.graph.tensor import constant
from onnxcl.importer.lower import lower
from onnxcl.importer.model import Model
from tests.support import assert_close, make_model, run_onnxcl, run_onnxruntime


@dataclass
class Fixed:
    """An input that the model holds as an initializer."""

    value: object


class Case:
    """One node. An input is an array that is fed, a `Fixed` value, or None where the node leaves it out."""

    def __init__(self, operator, *inputs, outputs=1, **attributes):
        self.operator, self.inputs, self.outputs, self.attributes = operator, inputs, outputs, attributes

    def __repr__(self):
        inputs = [f"{x.dtype}{list(x.shape)}" if isinstance(x, np.ndarray) else x for x in self.inputs]
        return f"{self.operator} of {inputs} with {self.attributes}"


def floats(*values):
    return np.array(values, np.float32)


def normal(*shape, dtype=np.float32, seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape)).astype(dtype)


def integers(*shape, dtype, seed=0):
    """Values from the whole range of `dtype`."""
    limits = np.iinfo(dtype)
    return np.asarray(np.random.default_rng([seed, *shape]).integers(limits.min, limits.max, shape, dtype, True))


def pack(cases, opset):
    """The model and its feed."""
    feed, constants, names, nodes = {}, {}, {id(None): ""}, []
    for number, case in enumerate(cases):
        for x in case.inputs:
            if id(x) not in names:
                name = names[id(x)] = f"x{len(names)}"
                (constants if isinstance(x, Fixed) else feed)[name] = x.value if isinstance(x, Fixed) else x
        inputs, outputs = [names[id(x)] for x in case.inputs], [f"y{number}_{i}" for i in range(case.outputs)]
        nodes.append(onnx.helper.make_node(case.operator, inputs, outputs, **case.attributes))
    return make_model(nodes, feed, [name for node in nodes for name in node.output], constants, opset), feed


def run(*cases, opset=21):
    return run_onnxcl(*pack(cases, opset))


def run_reference(model, feed):
    with np.errstate(all="ignore"):
        return [np.asarray(y) for y in ReferenceEvaluator(model).run(None, feed)]


def assert_agree(cases, opset=21, oracle=run_onnxruntime, tolerance=1e-5):
    model, feed = pack(cases, opset)
    _compare(cases, run_onnxcl(model, feed), oracle(model, feed), tolerance)


def assert_agree_with_both(cases, opset=21):
    model, feed = pack(cases, opset)
    results = run_onnxcl(model, feed)
    for oracle in (run_onnxruntime, run_reference):
        _compare(cases, results, oracle(model, feed), 1e-5)


def assert_give(*pairs, opset=21, tolerance=1e-6):
    """Each pair is a case and its result: an array, or a list in the type of the case's first input."""
    cases = [case for case, _ in pairs]
    expected = [np.array(y, case.inputs[0].dtype) if isinstance(y, list) else np.asarray(y) for case, y in pairs]
    _compare(cases, run(*cases, opset=opset), expected, tolerance)


def assert_serve_other_sizes(make_cases, opset=21, oracle=run_onnxruntime):
    """Lower `make_cases(n)` with a symbol for every size of 11, and expect the graph to be right where `n` is 13."""
    model, feed = pack(make_cases(11), opset)
    n = size_symbol("n", 11)
    specs = {name: Spec(tuple(n if size == 11 else size for size in x.shape), x.dtype) for name, x in feed.items()}
    with recording() as guards:
        stage = lower(Model(model), specs, lambda name, sizes: constant(feed[name]))
    assert [guard for guard in guards if not guard.holds({"n": 13})] == []
    cases = make_cases(13)
    model, feed = pack(cases, opset)
    results = stage.graph.evaluate(feed, {"n": 13})
    _compare(cases, [results[value.name] for value in model.graph.output], oracle(model, feed), 1e-5)


def refusal(case, opset=21):
    """Why the node is left to the fallback."""
    model, feed = pack([case], opset)
    specs = {name: Spec(x.shape, x.dtype) for name, x in feed.items()}
    with recording():
        return lower(Model(model), specs, lambda name, sizes: constant(feed[name])).fallback[0]


def _compare(cases, actual, expected, tolerance):
    owners = [case for case in cases for _ in range(case.outputs)]
    for case, ours, theirs in zip(owners, actual, expected, strict=True):
        try:
            assert_close([ours], [theirs], tolerance)
        except AssertionError as error:
            error.add_note(f"in {case}")
            raise
