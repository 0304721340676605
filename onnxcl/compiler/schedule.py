"""Put the kernels in order."""

import math
from collections import defaultdict
from collections.abc import Callable

from onnxcl.codegen.group import Group
from onnxcl.graph.dims import hint
from onnxcl.graph.graph import Graph, in_order
from onnxcl.graph.recurrence import Carried, Next, Outcome, Start
from onnxcl.plan.target import Target

_LARGE = 2**21  # elements


def schedule(graph: Graph, groups: list[Group], target: Target, *, is_step: bool) -> list[Group]:
    """Depth first from the outputs, so that a tensor is made shortly before it is read, and dies soon after.

    Grouped products come after all that any of them reads, or they could not be one launch. In a training step,
    what sums up large tensors comes as early as it can, so that no cotangent waits for a gradient of weights.
    """
    position = {node: number for number, node in enumerate(graph.nodes)}
    writers = {node: group for group in groups for node in group.outputs}
    ends = defaultdict[int, list[Group]](list)  # of each loop
    for node in graph.nodes:
        if isinstance(node.op, Start | Next):
            ends[node.op.loop].append(writers[node])

    def unit(group: Group) -> Group | int:
        """A loop is scheduled as one."""
        return group.loop.loop if group.loop else group

    def needs(group: Group) -> list[Group]:
        read = {x for node in group.nodes for x in node.inputs if x not in group.nodes}
        read = {y for x in read for y in (x.inputs if isinstance(x.op, Carried | Outcome) else [x]) if y in writers}
        return [writers[x] for x in sorted(read, key=position.__getitem__)] + group.after

    def parts(whole: Group | int) -> list[Group]:
        """A unit's groups, and those that they read from."""
        if isinstance(whole, Group):
            return [*needs(whole), whole]
        return in_order(ends[whole], lambda group: needs(group) if unit(group) == whole else [])

    grouped = [group for group in groups if group.is_grouped]
    results = (writers[x] for x in graph.outputs.values() if x in writers)
    early = _summaries(groups, needs, target) if is_step else []
    roots = map(unit, (*early, *(other for group in grouped for other in needs(group)), *grouped, *results))
    units = in_order(roots, lambda whole: map(unit, parts(whole)))
    order = [group for whole in units for group in parts(whole) if unit(group) == whole]
    places = {group: place for place, group in enumerate(order)}
    assert all(places[other] < places[group] for group in order for other in needs(group)), "kernels form a cycle"
    return order


def _summaries(groups: list[Group], needs: Callable[[Group], list[Group]], target: Target) -> list[Group]:
    """Those that store far less than they read, in the order in which they can run."""
    depths: dict[Group, float] = {}
    for group in in_order(groups, needs):
        depths[group] = math.inf if group.is_grouped else 1 + max(map(depths.__getitem__, needs(group)), default=0)

    def is_summary(group: Group) -> bool:
        read = {x for node in group.nodes for x in node.inputs if x not in group.nodes and x.inputs}
        size = sum(hint(x.size) for x in read)
        if target.backend == "cpu":  # a GPU leaves the small ones for later, when they can share launches
            return size > 2 * sum(hint(x.size) for x in group.outputs if x not in group.overwrites.values())
        return size >= _LARGE and size >= 2 * max(hint(x.size) for x in group.outputs) and bool(group.anchors)

    return sorted((x for x, depth in depths.items() if depth < math.inf and is_summary(x)), key=depths.__getitem__)
