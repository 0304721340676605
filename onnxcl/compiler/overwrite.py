"""Let a variable's next value take its place in memory, where its kernel can be the last to read the old one."""

from collections import defaultdict
from collections.abc import Mapping

from onnxcl.codegen.group import Group
from onnxcl.graph.contractions import Contract, Mix
from onnxcl.graph.dims import same
from onnxcl.graph.graph import Graph, in_order
from onnxcl.graph.primitives import Cast, Map, Reduce
from onnxcl.graph.tensor import Tensor
from onnxcl.graph.views import Permute, Reshape
from onnxcl.plan.target import Target


def overwrite(graph: Graph, groups: list[Group], updates: Mapping[str, str], target: Target) -> None:
    """Fill in the groups' `overwrites` and `after`. `updates` names the input that each output is the next value of."""
    readers = defaultdict[Tensor, dict[Group, None]](dict)
    for group in groups if updates else ():
        for x in (x for node in group.nodes for x in node.inputs if x not in group.nodes):
            readers[x][group] = None
    pairs = {graph.outputs[output]: graph.inputs[name] for output, name in updates.items() if name in graph.inputs}
    writers = {group: None for group in groups if not pairs.keys().isdisjoint(group.outputs)}
    for group in writers:
        is_last = not any(readers[x] for x in group.outputs)
        for old, new in ((pairs[x], x) for x in group.outputs if x in pairs):
            others = [other for other in readers[old] if other is not group]
            # Nothing waits for a kernel that is made to wait, so no cycle can arise.
            may_wait = is_last and writers.keys().isdisjoint(others)
            if (may_wait or not others) and _stores_once(group, target) and _stays_in_place(old, new, group):
                group.overwrites[old] = new
                group.after += others


def _stores_once(group: Group, target: Target) -> bool:
    """A GPU's tile stores its last row again where it overhangs."""
    is_plain = all(isinstance(x.op, Reduce) for x in group.anchors)
    is_tiled = all(isinstance(x.op, Contract | Mix) for x in group.anchors)
    return group.loop is None and (is_plain or (is_tiled and target.backend == "cpu"))


def _stays_in_place(old: Tensor, new: Tensor, group: Group) -> bool:
    """Whether each element is read only where its next value is stored, and so before that."""
    follows = {old}
    transposed: dict[Tensor, Tensor | None] = {}  # the last transposition between the anchor and a member
    for node in in_order(group.outputs, lambda x: x.inputs if x in group.nodes else ()):
        if node in group.members:
            earlier = next((transposed[x] for x in node.inputs if x in transposed), None)
            transposed[node] = node if isinstance(node.op, Permute) else earlier
        if node in group.nodes and not follows.isdisjoint(node.inputs):
            if not isinstance(node.op, Map | Cast | Reshape) or not same(node.size, old.size):
                return False
            follows.add(node)
    return all(transposed.get(x) is transposed.get(new) for x in follows & group.members)
