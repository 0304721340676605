"""Replacing each If by the branch that a feed takes, so that its nodes can be checked: a merged decoder is one If."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import onnx

from onnxcl.errors import Error
from onnxcl.importer.model import Model
from onnxcl.tools.check.node_cases import cut_short
from onnxcl.tools.check.reference import Reference


def with_branches_taken(model: Model, feed: Mapping[str, Any]) -> Model:
    """Nested Ifs go too, until a result is invalid: the branches of two nodes may use the same names."""
    with suppress(Error):
        while any(map(_is_if, model.nodes)):
            model = Model(_spliced(model, feed))
    return model


def _is_if(node: onnx.NodeProto) -> bool:
    return node.op_type == "If" and not node.domain


def _spliced(model: Model, feed: Mapping[str, Any]) -> onnx.ModelProto:
    names = dict.fromkeys(node.input[0] for node in model.nodes if _is_if(node))
    proto = cut_short(model, names)
    conditions = Reference(proto).run(feed, names)

    graph = proto.graph
    del graph.output[:], graph.node[:]
    graph.output.extend(model.outputs)
    for number, node in enumerate(model.nodes):
        if not _is_if(node):
            graph.node.append(node)
            continue
        branch = model.bodies[number]["then_branch" if conditions[node.input[0]].all() else "else_branch"].graph
        graph.initializer.extend(branch.initializer)
        graph.node.extend(branch.node)
        for result, name in zip(branch.output, node.output, strict=True):
            if name and name != result.name:
                graph.node.append(onnx.helper.make_node("Identity", [result.name], [name]))
    return proto
