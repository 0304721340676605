"""Switching an ONNX model's batch norm and dropout between inference and training."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxcl.errors import ModelError
from onnxcl.importer.editing import NodeBuilder, attribute, remove, set_attribute
from onnxcl.importer.model import Model
from onnxcl.importer.protos import graphs_in
from onnxcl.training.onnx.dataflow import Dataflow
from onnxcl.training.onnx.roles import Damage, Role, Survey

FOR_INFERENCE = (
    "Export the model in inference mode, as in torch.onnx.export(module.eval(), inputs, path, optimize=False)."
)


class ExportedMode(NamedTuple):
    """The mode that a file came in."""

    norms: set[str]  # the results of the batch norms that were training
    flags: set[str]  # the inputs that chose the mode
    is_training: bool


def leave_training(proto: onnx.ModelProto) -> ExportedMode:
    """Switch off each BatchNormalization and Dropout node. What only served training leaves the model's interface."""
    flow = Dataflow(proto)
    training_norms, switches, statistics = set[str](), set[str](), set[str]()
    for scope, _ in graphs_in(proto):
        for node in list(scope.node):
            if node.op_type == "Dropout":
                switches.update(filter(None, node.input[2:]))
                del node.input[2:]
            elif node.op_type == "BatchNormalization":
                if len(node.output) > 1 or attribute(node, "training_mode"):
                    training_norms.add(node.output[0])
                statistics.update(filter(None, node.output[1:]))
                _switch_norm_off(flow, scope, node)
            if node.op_type in ("Dropout", "BatchNormalization") and flow.model.opset < 7:
                set_attribute(node, "is_test", 1)
    remove(proto.graph.output, lambda value: flow.model.source(value.name) in statistics)
    roots = set(map(flow.unviewed, switches))
    is_training = bool(training_norms) or any(_is_true(flow, name) for name in roots)
    flags = _fix_inputs_to_false(proto.graph, roots)
    unread = flags | _only_read_for(switches, flow)
    remove(proto.graph.input, lambda value: value.name in unread)
    return ExportedMode(training_norms, flags, is_training)


def _switch_norm_off(flow: Dataflow, scope: onnx.GraphProto | onnx.FunctionProto, norm: onnx.NodeProto) -> None:
    for old, new in zip(norm.input[3:], norm.output[1:], strict=False):
        if new:  # in inference the moving statistics stay as they are
            scope.node.insert(list(scope.node).index(norm), helper.make_node("Identity", [old], [new]))
    if any(reader.op_type != "Identity" for name in norm.output[3:] if name for reader in flow.readers[name]):
        raise ModelError(f"The model reads the batch statistics of {norm.output[0]!r}. {FOR_INFERENCE}")
    del norm.output[1:]
    remove(norm.attribute, lambda item: item.name == "training_mode")


def _fix_inputs_to_false(graph: onnx.GraphProto, names: Collection[str]) -> set[str]:
    """Give the inputs among `names` an initializer, since a branch may read them too. Returns those inputs."""
    flags = {value.name: value.type.tensor_type for value in graph.input if value.name in names}
    remove(graph.initializer, lambda tensor: tensor.name in flags)
    for name, declared in flags.items():
        false = np.zeros([1] * len(declared.shape.dim), helper.tensor_dtype_to_np_dtype(declared.elem_type))
        graph.initializer.append(numpy_helper.from_array(false, name))
    return set(flags)


def _only_read_for(switches: Collection[str], flow: Dataflow) -> set[str]:
    """The inputs that a Dropout's mode was computed from, and nothing else is."""
    nodes = [flow.producers[name] for name in switches if name in flow.producers]
    return {name for node in nodes for name in node.input if name in flow.varying and flow.readers[name] == [node]}


def _is_true(flow: Dataflow, value: str) -> bool:
    return (values := flow.stored(value)) is not None and bool(values.any())


def stuck_norms(flow: Dataflow, found: Survey) -> list[Damage]:
    """The batch norms whose moving statistics a step could not move."""
    return [
        Damage(
            f"the moving statistics of {node.output[0]!r} are in a subgraph, or are no initializers",
            "Export it with plain batch norms, outside branches and loops, or freeze their weights.",
            _gains_of(flow, found, node),
        )
        for node in flow.nodes
        if _has_statistics(flow, node) and not _can_move(flow, node)
    ]


def enter_training(
    proto: onnx.ModelProto, exported: ExportedMode, found: Survey, trainable: Collection[str]
) -> dict[str, str]:
    """Switch on dropout, and each batch norm that is not frozen. Returns the output that updates each statistic."""
    flow, updates = Dataflow(proto), dict[str, str]()
    after_trained = flow.downstream(trainable)
    trains_all = all(name in trainable for name in found.having(Role.WEIGHT))
    for norm in [node for node in flow.nodes if _has_statistics(flow, node) and _can_move(flow, node)]:
        if gains := _gains_of(flow, found, norm):
            is_trained = not gains.isdisjoint(trainable)
        else:
            is_trained = trains_all or norm.input[0] in after_trained
        # A norm that was in inference mode while others were training was frozen on purpose.
        if is_trained and (norm.output[0] in exported.norms or not exported.norms):
            _switch_norm_on(flow.model, norm, updates)
    for scope, _ in list(graphs_in(proto)):
        for node in [node for node in scope.node if node.op_type == "Dropout"]:
            scope.node.extend(_switch_dropout_on(node, flow.model.opset))
    for tensor in proto.graph.initializer:
        if tensor.name in exported.flags:
            tensor.CopyFrom(numpy_helper.from_array(np.ones_like(flow.model.initializer(tensor.name)), tensor.name))
    return updates


def _has_statistics(flow: Dataflow, node: onnx.NodeProto) -> bool:
    """Whether it is a batch norm with moving statistics. One without is given the batch's, in either mode."""
    return node.op_type == "BatchNormalization" and flow.varying.isdisjoint(node.input[3:])


def _can_move(flow: Dataflow, norm: onnx.NodeProto) -> bool:
    return norm.output[0] in flow.model.producers and all(name in flow.model.initializers for name in norm.input[3:])


def _gains_of(flow: Dataflow, found: Survey, norm: onnx.NodeProto) -> set[str]:
    return {name for name in flow.sources[norm.input[1]] if found.roles[name] != Role.LITERAL}


def _switch_norm_on(model: Model, norm: onnx.NodeProto, updates: dict[str, str]) -> None:
    statistics = {name: f"\0next {updates.get(name, name)}" for name in norm.input[3:]}
    norm.input[3:] = [updates.get(name, name) for name in statistics]  # a shared layer moves them at each use
    norm.output[1:] = statistics.values()
    if model.opset >= 14:
        set_attribute(norm, "training_mode", 1)
    else:
        norm.output.extend(["", ""])  # the batch's own statistics, whose presence chooses the mode
    remove(norm.attribute, lambda item: item.name == "is_test")
    if model.proto.producer_name == "pytorch":
        _keep_unbiased_variance(model, norm)
    model.graph.output.extend(map(helper.make_empty_tensor_value_info, statistics.values()))
    updates |= statistics


def _keep_unbiased_variance(model: Model, norm: onnx.NodeProto) -> None:
    """PyTorch's moving variance takes the batch's times n / (n - 1), and ONNX's takes it as it is."""
    data, old_variance, result = norm.input[0], norm.input[4], norm.output[2]
    builder = NodeBuilder(result)
    norm.output[2] = biased = builder.name()
    element = model.initializers[old_variance.replace("\0next ", "")].data_type
    number = helper.tensor_dtype_to_np_dtype(element).type
    kept = builder.add("Mul", old_variance, builder.constant(number(attribute(norm, "momentum", 0.9))))
    elements = builder.add("Cast", builder.add("Size", data), to=element)
    channels = builder.add("Cast", builder.add("Size", old_variance), to=element)
    n = builder.add("Div", elements, channels)
    one = builder.constant(number(1))
    correction = builder.add("Div", n, builder.add("Max", builder.add("Sub", n, one), one))
    builder.add("Add", kept, builder.add("Mul", builder.add("Sub", biased, kept), correction), result=result)
    model.graph.node.extend(builder.nodes)


def _switch_dropout_on(dropout: onnx.NodeProto, opset: int) -> list[onnx.NodeProto]:
    """Returns the nodes that must be added to its graph."""
    builder = NodeBuilder(f"\0dropout {dropout.output[0]}")
    if opset >= 12:
        given_ratio = dropout.input[1] if len(dropout.input) > 1 else ""
        dropout.input[1:] = [given_ratio, builder.constant(np.True_)]
    else:
        ratio = np.float32(attribute(dropout, "ratio", 0.5))
        kept = builder.add("Greater", builder.add("RandomUniformLike", dropout.input[0]), builder.constant(ratio))
        scale = builder.add("Div", builder.add("Cast", kept, to=onnx.TensorProto.FLOAT), builder.constant(1 - ratio))
        dropout.input[0] = builder.add("Mul", dropout.input[0], scale)
    return builder.nodes
