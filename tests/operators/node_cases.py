"""Many independent nodes in one model, since building a model costs far more than running it."""

from dataclasses import dataclass

import numpy as np
import onnx
import onnx.reference

from onnxcl.graph.dims import recording, size_symbol
from onnxcl.graph.primitives import Spec
from onnxcl.graph.tensor import constant
from onnxcl.importer.lower import lower
from onnxcl.importer.model import Model
from tests.support import assert_close, make_model, run_onnxcl, run_onnxruntime


@dataclass
class Fed:
    """An input that arrives at run time. A node's first input does so unasked, and the others are constants."""

    value: np.ndarray


@dataclass
class Known:
    """A first input that is a constant."""

    value: np.ndarray


class Case:
    def __init__(self, op, *inputs, outputs=1, **attributes):
        self.op, self.inputs, self.outputs, self.attributes = op, inputs, outputs, attributes


def noise(*shape, dtype=np.float32):
    return (np.random.default_rng(shape).standard_normal(shape) * 10).astype(dtype)


def floats(*values):
    return np.array(values, np.float32)


def pack(cases, opset):
    nodes, feed, constants = [], {}, {}
    for number, case in enumerate(cases):
        names = ["" if x is None else f"x{number}_{place}" for place, x in enumerate(case.inputs)]
        for place, (name, x) in enumerate(zip(names, case.inputs, strict=True)):
            if isinstance(x, Fed):
                feed[name] = np.asarray(x.value)
            elif isinstance(x, Known):
                constants[name] = x.value
            elif name:
                (constants if place else feed)[name] = np.asarray(x)
        results = [f"y{number}_{place}" for place in range(case.outputs)]
        nodes.append(onnx.helper.make_node(case.op, names, results, **case.attributes))
    return make_model(nodes, feed, [name for node in nodes for name in node.output], constants, opset), feed


def run(*cases, opset=21):
    return run_onnxcl(*pack(cases, opset))


def run_to_lists(*cases, opset=21):
    return [result.tolist() for result in run(*cases, opset=opset)]


def run_reference(model, feed):
    return onnx.reference.ReferenceEvaluator(model).run(None, feed)


def assert_agree(*cases, opset=21, peer=run_onnxruntime):
    model, feed = pack(cases, opset)
    owners = [case for case in cases for _ in range(case.outputs)]
    for case, ours, theirs in zip(owners, run_onnxcl(model, feed), peer(model, feed), strict=True):
        try:
            assert_close([ours], [theirs])
        except AssertionError as error:
            error.add_note(f"case {cases.index(case)}: {case.op} {case.attributes}")
            raise


def assert_one_lowering_serves(nodes, shapes, constants=None, opset=21):
    """Lower `nodes` once, with a symbol for each axis of "x" that varies among `shapes`, and try it on them all."""
    outputs = [name for node in nodes for name in node.output]
    model = make_model(nodes, {"x": noise(*shapes[0])}, outputs, constants, opset)
    axes = list(zip(*shapes, strict=True))
    symbolic = tuple(size_symbol(f"s{a}", seen[0]) if len(set(seen)) > 1 else seen[0] for a, seen in enumerate(axes))
    with recording() as guards:
        stage = lower(Model(model), {"x": Spec(symbolic, np.dtype("float32"))}, lambda name, sizes: constant(0))
    for shape in shapes:
        feed, sizes = {"x": noise(*shape)}, {f"s{axis}": size for axis, size in enumerate(shape)}
        assert [guard for guard in guards if not guard.holds(sizes)] == []
        results = stage.graph.evaluate(feed, sizes)
        assert_close([results[name] for name in outputs], run_onnxruntime(model, feed))
