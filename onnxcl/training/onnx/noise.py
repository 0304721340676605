"""Taking out of an ONNX model the random draws that only training makes."""

from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxcl.errors import ModelError
from onnxcl.importer.editing import attribute, remove
from onnxcl.importer.operator_sets import RANDOM
from onnxcl.importer.protos import graphs_in
from onnxcl.training.onnx.dataflow import Dataflow, prune
from onnxcl.training.onnx.modes import FOR_INFERENCE, ExportedMode
from onnxcl.training.onnx.roles import Role, Survey

_BELOW, _ABOVE = ("Less", "LessOrEqual"), ("Greater", "GreaterOrEqual")
_CASTS = ("Cast", "CastLike", "Identity")
_NORMAL, _UNIFORM = ("RandomNormal", "RandomNormalLike"), ("RandomUniform", "RandomUniformLike")


class _Mask(NamedTuple):
    node: onnx.NodeProto  # which turns a draw into 0 or 1
    threshold: str  # the value that it compares the draw with


def remove_noise(proto: onnx.ModelProto, exported: ExportedMode, found: Survey) -> None:
    """Replace with its mean each draw of a spelled-out dropout, and of noise in a file exported for training.

    Other normal draws stay, as an autoencoder's must. The rest stay unless the file was exported for training.
    """
    flow, replaced = Dataflow(proto), []
    learnt = set(found.having(Role.WEIGHT, Role.OPEN))
    for draw in [node for node in flow.nodes if node.op_type in RANDOM]:
        name, mean = draw.output[0], _mean(draw)
        is_noise = mean is not None and _is_noise(flow, name, learnt, is_centred=mean == 0)
        if is_noise and not exported.is_training:
            raise ModelError(
                f"The model adds the noise {name!r}, and does not show whether inference does too. If it is "
                "for training alone, export the model without it, as module.eval() does, and add it to the data. Or "
                "make it an input of the model."
            )
        is_random_relu = draw.op_type in _UNIFORM and [x.op_type for x in flow.readers[name]] == ["PRelu"]
        if is_noise or is_random_relu:
            value = np.array(mean, helper.tensor_dtype_to_np_dtype(attribute(draw, "dtype", onnx.TensorProto.FLOAT)))
            draw.CopyFrom(helper.make_node("Constant", [], draw.output, value=numpy_helper.from_array(value)))
            replaced.append(name)
        elif mask := _mask_of(flow, draw):
            _replace_mask(flow, draw, mask)
            replaced += [name, mask.node.output[0]]
        elif exported.is_training and draw.op_type not in _NORMAL:
            raise _unknown_draw(name)
    stale = flow.downstream(replaced)  # their types and shapes followed from those of the draws
    for graph, _ in graphs_in(proto):
        remove(graph.value_info, lambda value: value.name in stale)
    prune(proto)


def _unknown_draw(name: str) -> ModelError:
    return ModelError(
        f"The model draws random numbers for {name!r}, and does not show what inference does instead. {FOR_INFERENCE}"
    )


def _mean(draw: onnx.NodeProto) -> float | None:
    if draw.op_type in _UNIFORM:
        return float(attribute(draw, "low") + attribute(draw, "high", 1)) / 2
    return attribute(draw, "mean") if draw.op_type in _NORMAL else None


def _is_noise(flow: Dataflow, value: str, learnt: set[str], is_centred: bool, scale: str = "") -> bool:
    """Whether a random value only jitters the data, by a fixed amount or fraction, unlike an autoencoder's draw.

    `is_centred` says that its mean is zero, and `scale` names the data that it has been multiplied by so far.
    """

    def jitters(node: onnx.NodeProto) -> bool:
        is_sum = node.op_type in ("Add", "Sub")
        if not (is_sum or node.op_type in ("Mul", "Div")) or learnt & flow.sources_of(node.input):
            return False
        data = [name for name in node.input if name in flow.varying and flow.unviewed(name) != flow.unviewed(value)]
        if not data:
            is_shifted = is_sum and not any(_is_zero(flow, name) for name in node.input)
            return _is_noise(flow, node.output[0], learnt, is_centred and not is_shifted, scale)
        if is_sum or not is_centred:
            return scale in ("", data[0])
        return _is_noise(flow, node.output[0], learnt, is_centred, data[0])

    users = _users(flow, value)
    return bool(users) and all(map(jitters, users))


def _mask_of(flow: Dataflow, draw: onnx.NodeProto) -> _Mask | None:
    """The mask that a draw becomes, if it has a fixed probability."""
    if draw.op_type == "Bernoulli":
        return None if draw.input[0] in flow.varying else _Mask(draw, draw.input[0])
    is_unit_interval = (attribute(draw, "low"), attribute(draw, "high", 1)) == (0, 1)
    users = _users(flow, draw.output[0])
    if draw.op_type in _UNIFORM and is_unit_interval and len(users) == 1:
        (user,) = users
        fixed = [name for name in user.input if name not in flow.varying]
        if user.op_type in (*_BELOW, *_ABOVE) and fixed == user.input[1:]:
            return _Mask(user, fixed[0])
        if user.op_type == "Add" and fixed and [x.op_type for x in flow.readers[user.output[0]]] == ["Floor"]:
            return _Mask(flow.readers[user.output[0]][0], fixed[0])
    return None


def _replace_mask(flow: Dataflow, draw: onnx.NodeProto, mask: _Mask) -> None:
    """Put the probability of a 1 in the place of a dropout's mask."""
    result = mask.node.output[0]
    _multiply_instead_of_selecting(flow, result)
    if not _is_rescaled(flow, result):
        raise _unknown_draw(draw.output[0])
    if mask.node.op_type in _ABOVE:
        flow.model.graph.initializer.append(numpy_helper.from_array(np.ones((), np.float32), f"{result} one"))
        mask.node.CopyFrom(helper.make_node("Sub", [f"{result} one", mask.threshold], [result]))
    else:
        mask.node.CopyFrom(helper.make_node("Identity", [mask.threshold], [result]))
    if draw is not mask.node:  # a CastLike may still ask for the draw's type, so some value must keep its name
        inputs = draw.input or [mask.threshold]
        if element := attribute(draw, "dtype"):
            draw.CopyFrom(helper.make_node("Cast", inputs, draw.output, to=element))
        else:
            draw.CopyFrom(helper.make_node("Identity", inputs, draw.output))


def _multiply_instead_of_selecting(flow: Dataflow, mask: str) -> None:
    """TensorFlow's dropout is where(mask, x, 0), which tf2onnx may write as mask * x + (not mask) * 0."""
    for user in _users(flow, mask):
        if user.op_type == "Where" and _is_zero(flow, user.input[2]):
            user.CopyFrom(helper.make_node("Mul", user.input[:2], user.output))
        elif user.op_type == "Not" and all(_gives_zero(flow, x) for x in _users(flow, user.output[0])):
            user.op_type = "Identity"


def _gives_zero(flow: Dataflow, node: onnx.NodeProto) -> bool:
    return node.op_type == "Mul" and any(_is_zero(flow, name) for name in node.input)


def _is_rescaled(flow: Dataflow, mask: str) -> bool:
    """Whether it only multiplies, next to a constant factor that makes up for what it drops."""
    users = [user for user in _users(flow, mask) if not _gives_zero(flow, user)]
    beside = [flow.producers[name] for user in users for name in user.input if name in flow.producers]
    after = [node for user in users for node in flow.readers[user.output[0]]]
    return all(user.op_type in ("Mul", "Div") for user in users) and any(
        node.op_type in ("Mul", "Div") and not flow.varying.issuperset(node.input) for node in (*users, *beside, *after)
    )


def _users(flow: Dataflow, value: str) -> list[onnx.NodeProto]:
    """The nodes that compute with a value, looking past casts and copies."""
    users = []
    for node in flow.readers[value]:
        if node.op_type not in _CASTS:
            users.append(node)
        elif node.input[0] == value:
            users += _users(flow, node.output[0])
    return users


def _is_zero(flow: Dataflow, value: str) -> bool:
    return (values := flow.stored(flow.unviewed(value))) is not None and not values.any()
