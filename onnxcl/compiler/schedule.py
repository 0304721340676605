"""Put the kernels in order."""

from __future__ import annotations

from onnxcl.codegen.group import Group
from onnxcl.graph.graph import Graph, in_order


def schedule(graph: Graph, groups: list[Group]) -> list[Group]:
    """Depth first from the outputs, so that a tensor is made shortly before it is read, and dies soon after."""
    position = {node: number for number, node in enumerate(graph.nodes)}
    writers = {node: group for group in groups for node in group.outputs}

    def needs(group: Group) -> list[Group]:
        read = {x for node in group.nodes for x in node.inputs if x not in group.nodes and x in writers}
        return [writers[x] for x in sorted(read, key=position.__getitem__)]

    return in_order((writers[x] for x in graph.outputs.values() if x in writers), needs)
