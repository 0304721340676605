"""Let a variable's next value take its place in memory, where no kernel but the one that writes it reads the old."""

from collections import defaultdict
from collections.abc import Mapping

from onnxcl.codegen.group import Group
from onnxcl.graph.dims import same
from onnxcl.graph.graph import Graph, in_order
from onnxcl.graph.primitives import Cast, Map, Reduce
from onnxcl.graph.tensor import Tensor
from onnxcl.graph.views import Reshape
from onnxcl.plan.target import Target


def overwrite(graph: Graph, groups: list[Group], updates: Mapping[str, str], target: Target) -> dict[Tensor, Tensor]:
    """The output that overwrites each such input. `updates` names the input that each output is the next value of."""
    readers = defaultdict[Tensor, set[Group]](set)
    for group in groups if updates else ():
        for x in (x for node in group.nodes for x in node.inputs):
            readers[x].add(group)
    found = {}
    for output, name in updates.items():
        if (old := graph.inputs.get(name)) is not None and len(readers[old]) == 1:
            (group,), new = readers[old], graph.outputs[output]
            if new in group.outputs and _stores_once(group, target) and _stays_in_place(old, group):
                found[old] = new
    return found


def _stores_once(group: Group, target: Target) -> bool:
    """A GPU's tile stores its last row again where it overhangs."""
    is_plain = all(isinstance(x.op, Reduce) for x in group.anchors)
    return group.loop is None and (is_plain or (group.product is not None and target.backend == "cpu"))


def _stays_in_place(old: Tensor, group: Group) -> bool:
    """Whether each element affects only results at its own offset, which are all computed before any is stored."""
    follows = {old}
    for node in in_order(group.outputs, lambda x: x.inputs if x in group.nodes else ()):
        if node in group.nodes and not follows.isdisjoint(node.inputs):
            if not isinstance(node.op, Map | Cast | Reshape) or not same(node.size, old.size):
                return False
            follows.add(node)
    return True
