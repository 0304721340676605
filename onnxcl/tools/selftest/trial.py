"""Running one case on the device and in onnxruntime."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx.parser

from onnxcl.graph.dtypes import Data
from onnxcl.inference.session import InferenceSession
from onnxcl.plan.target import Options
from onnxcl.runtime.opencl.device import Device
from onnxcl.tools.check.comparison import compare
from onnxcl.tools.check.reference import Reference
from onnxcl.tools.check.tolerance import choose_tolerance
from onnxcl.tools.selftest.cases import Case
from onnxcl.training.optimizers import SGD
from onnxcl.training.trainer import Trainer

_RATE = 1.0  # large, so that a step is not lost in the rounding of the weights
_STEPS = 3  # even and odd steps have kernel objects of their own


@dataclass(frozen=True)
class Answers:
    actual: Mapping[str, Any]
    expected: Mapping[str, Any]
    kernels: frozenset[str] = frozenset()  # the templates that ran


def run_case(case: Case, device: Device) -> dict[str, Any]:
    """The fields of an `Outcome`."""
    random = np.random.default_rng(0)
    model = model_of(case, random)
    tolerance = choose_tolerance(model, case.precision)
    rounds = list((_train if case.gradients else _infer)(case, model, device, random))
    found = [(name, compare(r.actual[name], x, tolerance)) for r in rounds for name, x in r.expected.items()]
    problem = next((f"{name!r} {difference.problem}" for name, difference in found if difference.problem), None)
    return {
        "verdict": "mismatch" if problem else "ok",
        "error": max(difference.error for _, difference in found),
        "tolerance": tolerance.value,
        "problem": problem,
        "kernels": sorted({kernel for r in rounds for kernel in r.kernels}),
    }


def model_of(case: Case, random: np.random.Generator) -> onnx.ModelProto:
    model = _parse(case.graph, case.opset)
    for value in [value for value in model.graph.input if value.name.startswith("w")]:
        model.graph.input.remove(value)
        model.graph.initializer.append(onnx.numpy_helper.from_array(_weights(value, random), value.name))
    return model


def _infer(case: Case, model: onnx.ModelProto, device: Device, random: np.random.Generator) -> Iterator[Answers]:
    reference, names = Reference(model), [value.name for value in model.graph.output]
    options = Options(units=None if case.unit is None else frozenset({case.unit}))
    with InferenceSession(
        model, device=device, precision=case.precision, fallback="error", _options=options
    ) as session:
        for sizes in (*case.sizes, case.sizes[0]):  # the last call replays a plan, on new data
            feed = {value.name: draw(value, sizes, random) for value in model.graph.input}
            actual = dict(zip(names, session.run(None, feed), strict=True))
            kernels = frozenset(launch.kernel.rpartition("_")[0] for launch in session.explain(feed).launches)
            yield Answers(actual, expected := reference.run(feed, actual), kernels)
            if case.donated:
                yield Answers({name: x.numpy() for name, x in session.execute(feed, case.donated).items()}, expected)


def _train(case: Case, model: onnx.ModelProto, device: Device, random: np.random.Generator) -> Iterator[Answers]:
    """Each step of plain SGD must move the weights by their gradients."""
    assert case.gradients is not None
    backward = _parse(case.gradients, case.opset)
    for value in backward.graph.input:
        value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    reference = Reference(backward)
    trainer = Trainer(model, device, case.precision, seed=0, loss="squared_error", optimizer=SGD(_RATE))
    for _ in range(_STEPS):
        x, target = (draw(model.graph.input[0], {}, random) for _ in range(2))
        before = {name: weights.copy() for name, weights in trainer.weights().items()}
        float(trainer.step(x, target))
        actual = {f"d{name}": (before[name] - after) / _RATE for name, after in trainer.weights().items()}
        yield Answers(actual, reference.run({"x": x, "target": target, **before}, actual))


def _parse(graph: str, opset: int) -> onnx.ModelProto:
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]> case {graph}')


def draw(value: onnx.ValueInfoProto, sizes: Mapping[str, int], random: np.random.Generator) -> Data:
    shape = [axis.dim_value or sizes[axis.dim_param] for axis in value.type.tensor_type.shape.dim]
    if value.type.tensor_type.elem_type == onnx.TensorProto.INT64:
        return random.integers(0, 100, shape, np.int64)
    if value.type.tensor_type.elem_type == onnx.TensorProto.UINT8:
        return random.integers(0, 256, shape, np.uint8)
    return random.standard_normal(shape, np.float32)


def _weights(value: onnx.ValueInfoProto, random: np.random.Generator) -> Data:
    """Scaled so that a layer's results are about as large as its inputs, and saturate nothing."""
    weights = draw(value, {}, random)
    if weights.ndim == 1 or weights.dtype == np.uint8:
        return weights
    terms = len(weights) if weights.ndim == 2 else weights.size // max(weights.shape[:2])
    return weights / np.float32(np.sqrt(terms))
