"""Taking out of an ONNX model the random draws that only training makes."""

from __future__ import annotations

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxcl.errors import ModelError
from onnxcl.importer.operator_sets import RANDOM
from onnxcl.importer.protos import graphs_in
from onnxcl.training.onnx.flow import Flow, attribute, prune, remove
from onnxcl.training.onnx.modes import FOR_INFERENCE, Exported
from onnxcl.training.onnx.roles import Role, Survey

_BELOW, _ABOVE = ("Less", "LessOrEqual"), ("Greater", "GreaterOrEqual")
_CASTS = ("Cast", "CastLike", "Identity")


def remove_noise(proto: onnx.ModelProto, exported: Exported, found: Survey) -> None:
    """Dropout that is spelled out, and noise in a file that was exported for training, give way to their means.

    Other normal draws stay, as an autoencoder's must. The rest stay unless the file was exported for training.
    """
    flow, replaced = Flow(proto), []
    learnt = {name for name, role in found.roles.items() if role in (Role.WEIGHT, Role.OPEN)}
    for draw in [node for node in flow.nodes if node.op_type in RANDOM]:
        is_normal, is_uniform = (draw.op_type.startswith(kind) for kind in ("RandomNormal", "RandomUniform"))
        mean = attribute(draw, "mean") if is_normal else (attribute(draw, "low") + attribute(draw, "high", 1)) / 2
        is_slope = is_uniform and [x.op_type for x in flow.readers[draw.output[0]]] == ["PRelu"]  # of a randomised ReLU
        is_noise = (is_normal or is_uniform) and _is_noise(flow, draw.output[0], learnt, is_centred=not mean)
        if is_noise and not exported.is_training:
            raise ModelError(
                f"The model adds the noise {draw.output[0]!r}, and does not show whether inference does too. If it is "
                "for training alone, export the model without it, as module.eval() does, and add it to the data. Or "
                "make it an input of the model."
            )
        if is_slope or is_noise:
            value = np.array(mean, helper.tensor_dtype_to_np_dtype(attribute(draw, "dtype", onnx.TensorProto.FLOAT)))
            draw.CopyFrom(helper.make_node("Constant", [], draw.output, value=numpy_helper.from_array(value)))
            replaced.append(draw.output[0])
            continue
        coin, chance = _coin(flow, draw)
        if coin is None and (is_normal or not exported.is_training):
            continue
        if coin is not None:
            _multiply_instead_of_selecting(flow, coin.output[0])
        if coin is None or not _is_rescaled(flow, coin.output[0]):
            raise ModelError(
                f"The model draws random numbers for {draw.output[0]!r}, and does not show what inference does "
                f"instead. {FOR_INFERENCE}"
            )
        result = coin.output[0]
        if coin.op_type in _ABOVE:
            proto.graph.initializer.append(numpy_helper.from_array(np.ones((), np.float32), f"{result} one"))
            coin.CopyFrom(helper.make_node("Sub", [f"{result} one", chance], [result]))
        else:
            coin.CopyFrom(helper.make_node("Identity", [chance], [result]))
        if draw.op_type in RANDOM:  # a CastLike may still ask for its type
            like = {"to": attribute(draw, "dtype")} if attribute(draw, "dtype") else {}
            draw.CopyFrom(helper.make_node("Cast" if like else "Identity", draw.input or [chance], draw.output, **like))
        replaced += [draw.output[0], result]
    stale = flow.downstream(replaced)  # their types and shapes followed from the coin's
    for graph, _ in graphs_in(proto):
        remove(graph.value_info, lambda value: value.name in stale)
    prune(proto)


def _is_noise(flow: Flow, value: str, learnt: set[str], is_centred: bool, scale: str = "") -> bool:
    """Whether it only jitters the data, by a fixed amount or share. An autoencoder computes its deviation."""

    def jitters(step: onnx.NodeProto) -> bool:
        is_sum = step.op_type in ("Add", "Sub")
        if not (is_sum or step.op_type in ("Mul", "Div")) or learnt & flow.sources_of(step.input):
            return False
        data = [name for name in step.input if name in flow.varying and flow.unviewed(name) != flow.unviewed(value)]
        if not data:
            is_shifted = is_sum and not any(_is_zero(flow, name) for name in step.input)
            return _is_noise(flow, step.output[0], learnt, is_centred and not is_shifted, scale)
        if is_sum or not is_centred:
            return scale in ("", data[0])
        return _is_noise(flow, step.output[0], learnt, is_centred, data[0])

    steps = _past_casts(flow, value)
    return bool(steps) and all(map(jitters, steps))


def _coin(flow: Flow, draw: onnx.NodeProto) -> tuple[onnx.NodeProto | None, str]:
    """The node that turns a draw into 0 or 1 with a fixed chance, and the value that it compares with."""
    if draw.op_type == "Bernoulli":
        return (None if draw.input[0] in flow.varying else draw), draw.input[0]
    is_unit = (attribute(draw, "low"), attribute(draw, "high", 1)) == (0, 1)
    steps = _past_casts(flow, draw.output[0])
    if draw.op_type.startswith("RandomUniform") and is_unit and len(steps) == 1:
        step = steps[0]
        fixed = [name for name in step.input if name not in flow.varying]
        if step.op_type in (*_BELOW, *_ABOVE) and fixed == step.input[1:]:
            return step, fixed[0]
        if step.op_type == "Add" and fixed and [x.op_type for x in flow.readers[step.output[0]]] == ["Floor"]:
            return flow.readers[step.output[0]][0], fixed[0]
    return None, ""


def _multiply_instead_of_selecting(flow: Flow, mask: str) -> None:
    """TensorFlow's dropout is where(mask, x, 0), which tf2onnx may write as mask * x + (not mask) * 0."""
    for step in _past_casts(flow, mask):
        if step.op_type == "Where" and _is_zero(flow, step.input[2]):
            step.CopyFrom(helper.make_node("Mul", step.input[:2], step.output))
        elif step.op_type == "Not" and all(_gives_zero(flow, x) for x in _past_casts(flow, step.output[0])):
            step.op_type = "Identity"


def _gives_zero(flow: Flow, node: onnx.NodeProto) -> bool:
    return node.op_type == "Mul" and any(_is_zero(flow, name) for name in node.input)


def _is_rescaled(flow: Flow, mask: str) -> bool:
    """Whether it only multiplies, next to a constant factor that makes up for what it drops."""
    steps = [step for step in _past_casts(flow, mask) if not _gives_zero(flow, step)]
    beside = [flow.producers[name] for step in steps for name in step.input if name in flow.producers]
    after = [node for step in steps for node in flow.readers[step.output[0]]]
    return all(step.op_type in ("Mul", "Div") for step in steps) and any(
        node.op_type in ("Mul", "Div") and not flow.varying.issuperset(node.input) for node in (*steps, *beside, *after)
    )


def _past_casts(flow: Flow, value: str) -> list[onnx.NodeProto]:
    """The nodes that compute with a value."""
    steps = []
    for node in flow.readers[value]:
        if node.op_type not in _CASTS:
            steps.append(node)
        elif node.input[0] == value:
            steps += _past_casts(flow, node.output[0])
    return steps


def _is_zero(flow: Flow, value: str) -> bool:
    return (values := flow.stored(flow.unviewed(value))) is not None and not values.any()
