"""A model as one feed runs it, with the nodes of a branch in the place of its If. A merged decoder is all in one."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import onnx

from onnxcl.errors import Error
from onnxcl.importer.model import Model
from onnxcl.tools.check.node_cases import cut_short
from onnxcl.tools.check.reference import Reference


def with_branches_taken(model: Model, feed: Mapping[str, Any]) -> Model:
    """As far as that goes: the branches of two nodes may use the same names."""
    with suppress(Error):
        while choices := {n: x.input[0] for n, x in enumerate(model.nodes) if x.op_type == "If" and not x.domain}:
            model = Model(_spliced(model, choices, feed))
    return model


def _spliced(model: Model, choices: dict[int, str], feed: Mapping[str, Any]) -> onnx.ModelProto:
    names = dict.fromkeys(choices.values())
    proto = cut_short(model, names)
    conditions = Reference(proto).run(feed, names)

    graph = proto.graph
    del graph.output[:], graph.node[:]
    graph.output.extend(model.outputs)
    for number, node in enumerate(model.nodes):
        if number not in choices:
            graph.node.append(node)
            continue
        branch = model.bodies[number]["then_branch" if conditions[choices[number]].all() else "else_branch"].graph
        graph.initializer.extend(branch.initializer)
        graph.node.extend(branch.node)
        for result, name in zip(branch.output, node.output, strict=True):
            if name and name != result.name:
                graph.node.append(onnx.helper.make_node("Identity", [result.name], [name]))
    return proto
