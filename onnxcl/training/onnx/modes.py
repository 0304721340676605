"""Switching an ONNX model's batch norm and dropout between inference and training."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxcl.errors import ModelError
from onnxcl.importer.model import Model
from onnxcl.importer.protos import graphs_in
from onnxcl.training.onnx.flow import Flow, Steps, attribute, remove, set_attribute
from onnxcl.training.onnx.roles import Damage, Role, Survey

FOR_INFERENCE = (
    "Export the model in inference mode, as in torch.onnx.export(module.eval(), inputs, path, optimize=False)."
)


class Exported(NamedTuple):
    """The mode that a file came in."""

    norms: set[str]  # the results of the batch norms that were training
    flags: set[str]  # the inputs that chose the mode
    is_training: bool


def leave_training(proto: onnx.ModelProto) -> Exported:
    """Switch off each BatchNormalization and Dropout node. What only served training leaves the model's interface."""
    graph, flow = proto.graph, Flow(proto)
    norms, switches, statistics = set[str](), set[str](), set[str]()
    for each, _ in graphs_in(proto):
        for node in list(each.node):
            if node.op_type == "Dropout":
                switches.update(filter(None, node.input[2:]))
                del node.input[2:]
            elif node.op_type == "BatchNormalization":
                if len(node.output) > 1 or attribute(node, "training_mode"):
                    norms.add(node.output[0])
                statistics.update(filter(None, node.output[1:]))
                # In inference the moving statistics stay as they are.
                for old, new in zip(node.input[3:], node.output[1:], strict=False):
                    if new:
                        each.node.insert(list(each.node).index(node), helper.make_node("Identity", [old], [new]))
                saved = set(filter(None, node.output[3:]))
                if any(x.op_type != "Identity" for name in saved for x in flow.readers[name]):
                    raise ModelError(f"The model reads the batch statistics of {node.output[0]!r}. {FOR_INFERENCE}")
                del node.output[1:]
                remove(node.attribute, lambda item: item.name == "training_mode")
            if node.op_type in ("Dropout", "BatchNormalization") and flow.model.opset < 7:
                set_attribute(node, "is_test", 1)
    remove(graph.output, lambda value: flow.model.source(value.name) in statistics)
    roots = set(map(flow.unviewed, switches))
    flags = [value for value in graph.input if value.name in roots]
    exported = Exported(norms, {value.name for value in flags}, bool(norms) or any(_is_true(flow, x) for x in roots))
    remove(graph.initializer, lambda tensor: tensor.name in exported.flags)
    for flag in flags:  # which a branch may read too
        declared = flag.type.tensor_type
        off = np.zeros([1] * len(declared.shape.dim), helper.tensor_dtype_to_np_dtype(declared.elem_type))
        graph.initializer.append(numpy_helper.from_array(off, flag.name))
    unread = exported.flags | _only_read_for(switches, flow)
    remove(graph.input, lambda value: value.name in unread)
    return exported


def _only_read_for(switches: Collection[str], flow: Flow) -> set[str]:
    """The inputs that a Dropout's mode was computed from, and nothing else is."""
    nodes = [flow.producers[name] for name in switches if name in flow.producers]
    return {name for node in nodes for name in node.input if name in flow.varying and flow.readers[name] == [node]}


def _is_true(flow: Flow, value: str) -> bool:
    return (values := flow.stored(value)) is not None and bool(values.any())


def stuck_norms(flow: Flow, found: Survey) -> list[Damage]:
    """The batch norms whose moving statistics a step could not move."""
    return [
        Damage(
            f"the moving statistics of {node.output[0]!r} are in a subgraph, or are no initializers",
            "Export it with plain batch norms, outside branches and loops, or freeze their weights.",
            _gains(flow, found, node),
        )
        for node in flow.nodes
        if _has_statistics(flow, node) and not _can_move(flow, node)
    ]


def enter_training(
    proto: onnx.ModelProto, exported: Exported, found: Survey, trainable: Collection[str]
) -> dict[str, str]:
    """Switch on dropout, and each batch norm that is not frozen. Returns the output that updates each statistic."""
    graph, flow, updates = proto.graph, Flow(proto), dict[str, str]()
    moving = flow.downstream(trainable)
    is_whole = all(name in trainable for name, role in found.roles.items() if role == Role.WEIGHT)
    for node in [node for node in flow.nodes if _has_statistics(flow, node) and _can_move(flow, node)]:
        gains = _gains(flow, found, node)
        is_trained = not gains.isdisjoint(trainable) if gains else is_whole or node.input[0] in moving
        # One that was left out while others were training was meant to be.
        if is_trained and (node.output[0] in exported.norms or not exported.norms):
            _switch_norm_on(flow.model, node, updates)
    for each, _ in list(graphs_in(proto)):
        for node in [node for node in each.node if node.op_type == "Dropout"]:
            each.node.extend(_switch_dropout_on(node, flow.model.opset))
    for tensor in graph.initializer:
        if tensor.name in exported.flags:
            tensor.CopyFrom(numpy_helper.from_array(np.ones_like(flow.model.initializer(tensor.name)), tensor.name))
    return updates


def _has_statistics(flow: Flow, node: onnx.NodeProto) -> bool:
    """A batch norm that keeps none is given those of the batch, in either mode."""
    return node.op_type == "BatchNormalization" and flow.varying.isdisjoint(node.input[3:])


def _can_move(flow: Flow, norm: onnx.NodeProto) -> bool:
    return norm.output[0] in flow.model.producers and all(name in flow.model.initializers for name in norm.input[3:])


def _gains(flow: Flow, found: Survey, norm: onnx.NodeProto) -> set[str]:
    return {name for name in flow.sources[norm.input[1]] if found.roles[name] != Role.LITERAL}


def _switch_norm_on(model: Model, norm: onnx.NodeProto, updates: dict[str, str]) -> None:
    statistics = {name: f"\0next {updates.get(name, name)}" for name in norm.input[3:]}
    norm.input[3:] = [updates.get(name, name) for name in statistics]  # a shared layer moves them at each use
    norm.output[1:] = [*statistics.values(), *([""] * 2 if model.opset < 14 else [])]
    if model.opset >= 14:
        set_attribute(norm, "training_mode", 1)
    remove(norm.attribute, lambda item: item.name == "is_test")
    if model.proto.producer_name == "pytorch":
        _keep_unbiased_variance(model, norm)
    model.graph.output.extend(map(helper.make_empty_tensor_value_info, statistics.values()))
    updates |= statistics


def _keep_unbiased_variance(model: Model, norm: onnx.NodeProto) -> None:
    """PyTorch's moving variance takes the batch's times n / (n - 1), and ONNX's takes it as it is."""
    result, steps = norm.output[2], Steps(norm.output[2])
    norm.output[2] = steps.name()
    like = model.initializers[norm.input[4].replace("\0next ", "")].data_type
    number = helper.tensor_dtype_to_np_dtype(like).type
    kept = steps.add("Mul", norm.input[4], steps.constant(number(attribute(norm, "momentum", 0.9))))
    count = steps.add("Div", *(steps.add("Cast", steps.add("Size", norm.input[n]), to=like) for n in (0, 4)))
    one = steps.constant(number(1))
    correction = steps.add("Div", count, steps.add("Max", steps.add("Sub", count, one), one))
    steps.add("Add", kept, steps.add("Mul", steps.add("Sub", norm.output[2], kept), correction), result=result)
    model.graph.node.extend(steps.nodes)


def _switch_dropout_on(dropout: onnx.NodeProto, opset: int) -> list[onnx.NodeProto]:
    """Returns the nodes that it then needs."""
    steps = Steps(f"\0dropout {dropout.output[0]}")
    if opset >= 12:
        dropout.input[:] = [*[*dropout.input, ""][:2], steps.constant(np.True_)]
    else:
        ratio = np.float32(attribute(dropout, "ratio", 0.5))
        kept = steps.add("Greater", steps.add("RandomUniformLike", dropout.input[0]), steps.constant(ratio))
        scale = steps.add("Div", steps.add("Cast", kept, to=onnx.TensorProto.FLOAT), steps.constant(1 - ratio))
        dropout.input[0] = steps.add("Mul", dropout.input[0], scale)
    return steps.nodes
