"""Decide which nodes share a kernel, and so which tensors are ever stored.

Forwards, each elementwise node joins the anchor that produces its input, and runs as that kernel stores. Backwards,
whatever is left is computed inside the kernels that read it, unless that would repeat real work.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping
from typing import NamedTuple

from onnxcl.codegen.attention import Attend, Scores
from onnxcl.codegen.contraction import Contract
from onnxcl.codegen.group import Group, is_literal
from onnxcl.codegen.mixing import Mix
from onnxcl.graph.dims import hint, same
from onnxcl.graph.functions import FUNCTIONS
from onnxcl.graph.graph import Graph
from onnxcl.graph.primitives import Bitcast, Cast, Concat, Constant, Copy, Gather, Input, Iota, Map, Reduce
from onnxcl.graph.recurrence import Carried, Next, Outcome, Start, Turn, loops_of
from onnxcl.graph.searches import Merge, Scatter
from onnxcl.graph.tensor import Tensor
from onnxcl.graph.views import Pad, Permute, Reshape, View
from onnxcl.plan.target import Options

# A device may limit a kernel's arguments to 1,024 bytes, and each tensor takes 16.
_TENSORS_JOINED, _TENSORS = 32, 60
_NODES = 100  # in a kernel: build time grows faster than its length
_REDUCTIONS = 3  # in a kernel: each has its own local memory
_VIEWS = 10  # between a kernel and its memory: each makes the index arithmetic longer
_REPEATS = 4  # how often a cheap node may be computed


class Use(NamedTuple):
    """One way in which a kernel reads a node."""

    group: Group
    path: tuple[Tensor, ...] = ()  # the nodes on the way that change the index
    repeats: float = 1  # reads of each element
    addressed: bool = False  # whether the template needs it in memory, behind views at most


def fuse(graph: Graph, options: Options) -> list[Group]:
    loops, scores = loops_of(graph.nodes), _unstored_scores(graph)
    counts = graph.uses()
    homes = _join_anchors(graph, counts, loops, scores, options)
    groups = list(dict.fromkeys(homes.values()))
    tensors = defaultdict[Group, int](int, {group: _tensor_count(group, counts) for group in groups})
    uses = defaultdict[Tensor, dict[Use, None]](dict)
    results = set(graph.outputs.values()) | {x for x in graph.nodes if isinstance(x.op, Start | Next)}
    spare = _easily_recomputed(graph, homes)
    for node in reversed(graph.nodes):
        if isinstance(node.op, Input | Constant | Carried | Outcome) or (node in results and 0 in node.shape):
            continue
        readers, home = list(uses.pop(node, ())), homes.get(node)
        if node not in loops:
            readers = [use._replace(repeats=math.inf) if use.group.loop else use for use in readers]
        extra = _extra_tensors(node)
        inlined = [
            use
            for use in readers
            if use.group is home
            or node in scores
            or (use.addressed and isinstance(node.op, View))
            or (
                options.fuse
                and node not in results
                and _may_inline(node, use, readers, home is not None, node in spare, tensors[use.group] + extra)
            )
        ]
        if node in results or len(inlined) < len(readers):
            # Once it is stored anyway, others may as well read it.
            inlined = [use for use in inlined if use.group is home or (use.addressed and isinstance(node.op, View))]
            if home is None and options.fuse and _may_share(node, readers, tensors[readers[0].group] if readers else 0):
                home, inlined = readers[0].group, []
                tensors[home] += 1
            if home is None:
                groups.append(home := Group(loop=loops.get(node)))
                tensors[home] = 2
            home.outputs.insert(0, node)
            inlined.append(Use(home))
        for use in inlined:
            if node not in use.group.nodes and node not in use.group.members:
                tensors[use.group] += extra
            use.group.nodes.add(node)
            for position, x in enumerate(node.inputs):
                uses[x][_through(node, position, use)] = None
    return [group for group in groups if group.outputs]


def _unstored_scores(graph: Graph) -> set[Tensor]:
    """Attention's scores, and what follows from them up to its softmax."""
    scores: set[Tensor] = set()
    for node in graph.nodes:
        if isinstance(node.op, Scores) or (not isinstance(node.op, Attend) and scores.intersection(node.inputs)):
            scores.add(node)
    return scores


def _easily_recomputed(graph: Graph, homes: dict[Tensor, Group]) -> set[Tensor]:
    """The members that are a cheap function of others which their kernel stores anyway."""
    stored = set(graph.outputs.values())
    for node in reversed(graph.nodes):
        if isinstance(node.op, Reshape) and node in stored:
            stored.update(node.inputs)
        stored.update(x for x in node.inputs if x in homes and homes[x] is not homes.get(node))
    spare: set[Tensor] = set()
    for node, home in homes.items():
        is_cheap = isinstance(node.op, Reshape) or (isinstance(node.op, Map) and FUNCTIONS[node.op.function].cheap)
        if is_cheap and all(x in stored or x in spare for x in node.inputs if homes.get(x) is home):
            spare.add(node)
    return spare


def _may_inline(node: Tensor, use: Use, readers: list[Use], is_member: bool, is_spare: bool, tensors: int) -> bool:
    op = node.op
    if use.addressed or (node not in use.group.nodes and (len(use.group.nodes) >= _NODES or tensors > _TENSORS)):
        return False
    if isinstance(op, View | Iota | Turn):
        return len(use.path) < _VIEWS and len(readers) <= _NODES
    repeats = sum(reader.repeats for reader in readers)
    if is_member or isinstance(op, Copy):
        return is_spare and repeats <= 1
    large = {x for x in node.inputs if not is_literal(x) and hint(x.size) * _REPEATS > hint(node.size)}
    if isinstance(op, Cast | Bitcast) or (isinstance(op, Map) and FUNCTIONS[op.function].cheap and len(large) <= 1):
        return repeats <= _REPEATS
    return repeats <= 1


def _may_share(node: Tensor, readers: list[Use], tensors: int) -> bool:
    """Whether the elementwise kernel that alone reads a node, in the same places, can store it as well."""
    if len(readers) != 1 or readers[0] != Use(group := readers[0].group) or group.anchors:
        return False
    has_room = len(group.nodes) < _NODES and tensors < _TENSORS
    return has_room and group.loop is None and isinstance(node.op, Map) and same(group.outputs[0].shape, node.shape)


def _through(node: Tensor, position: int, use: Use) -> Use:
    """How the kernel reads one of a node's inputs, given how it reads the node."""
    x = node.inputs[position]
    if isinstance(node.op, Contract):
        return Use(use.group, addressed=True)
    if isinstance(node.op, Reduce | Mix) or (isinstance(node.op, Attend) and position == 0):
        return Use(use.group)
    if isinstance(node.op, Scores | Attend):
        return Use(use.group, (x,), _REPEATS)
    if (isinstance(node.op, Merge) and position == 0) or (isinstance(node.op, Scatter) and position == 1):
        return use._replace(path=(*use.path, node), repeats=math.inf)  # keys are searched
    if node in use.group.members and x in use.group.members:
        return Use(use.group)
    if not isinstance(node.op, View | Concat | Gather | Scatter) and same(x.shape, node.shape):
        return use
    growth = 1 if isinstance(node.op, Concat | Pad) else max(1, hint(node.size) / max(hint(x.size), 1))
    return use._replace(path=(*use.path, node), repeats=use.repeats * growth)


def _extra_tensors(node: Tensor) -> int:
    """How many more arguments a kernel needs when it computes the node rather than reading it."""
    return max(0, len({x for x in node.inputs if not is_literal(x)}) - 1) + isinstance(node.op, Gather)


def _tensor_count(group: Group, uses: Mapping[Tensor, int]) -> int:
    """An upper bound on the arguments for the members: any that is also read from elsewhere may be stored."""
    reads = Counter(x for node in group.members for x in node.inputs if not is_literal(x))
    return len(reads.keys() - group.members) + sum(reads[x] < uses[x] for x in group.members) + 2


def _join_anchors(
    graph: Graph, uses: Mapping[Tensor, int], loops: dict[Tensor, Turn], scores: set[Tensor], options: Options
) -> dict[Tensor, Group]:
    """The group of each anchor, and of each node that can run in an anchor's store.

    A node may only join the latest group that it depends on, and only if it depends on it through members alone. That
    keeps the kernels free of cycles. Reductions of one form that wait for the same group share a kernel too.
    """
    homes: dict[Tensor, Group] = {}
    groups: list[Group] = []
    latest: dict[Tensor, int] = {}
    orders: dict[Tensor, Hashable] = {}  # members with equal entries hold an element at the same offset
    siblings: dict[Hashable, int] = {}  # the group of the reductions of one form that wait for one group

    def has_room(group: Group, node: Tensor) -> bool:
        return len(group.members) < _NODES and _tensor_count(group, uses) + len(node.inputs) < _TENSORS_JOINED

    for node in graph.nodes:
        latest[node] = number = max((latest[x] for x in node.inputs), default=-1)
        inside = [x for x in node.inputs if latest[x] == number] if number >= 0 and node not in scores else []
        order = None
        through_members = (
            options.fuse and inside and all(x in homes and (x in loops) == (node in loops) for x in inside)
        )
        if through_members and has_room(groups[number], node):
            order = _order_in(groups[number], node, inside, orders)
        if order is None and isinstance(node.op, Contract | Attend | Mix | Reduce):
            latest[node], order = len(groups), _ANCHOR
            if isinstance(node.op, Reduce) and options.fuse:
                kind = number, node.op.axes, str(node.inputs[0].shape), loops.get(node) and loops[node].loop
                if (
                    kind in siblings
                    and has_room(twin := groups[siblings[kind]], node)
                    and len(twin.anchors) < _REDUCTIONS
                ):
                    latest[node] = siblings[kind]
                siblings[kind] = latest[node]
            if latest[node] == len(groups):
                groups.append(Group(loop=loops.get(node)))
        if order is not None:
            homes[node], orders[node] = groups[latest[node]], order
            homes[node].members.add(node)
            if isinstance(node.op, Contract | Attend | Mix | Reduce):
                homes[node].anchors.append(node)
    return homes


_ANCHOR, _FULL = "anchor", "full"  # the order of an anchor's result, and that of a reduction's input


def _order_in(group: Group, node: Tensor, inside: list[Tensor], orders: dict[Tensor, Hashable]) -> Hashable | None:
    """The order of a node's elements if it can join `group`, given its inputs from there."""
    op, anchor, first = node.op, group.anchors[0], orders[inside[0]]
    if isinstance(op, Reshape):
        return first
    if isinstance(op, Permute) and isinstance(anchor.op, Contract | Attend | Mix):
        return first, str(inside[0].shape), op.order
    is_elementwise = isinstance(op, Map | Cast | Bitcast | Copy)
    if is_elementwise and all(orders[x] == first and same(x.shape, node.shape) for x in inside):
        return first
    if not isinstance(anchor.op, Reduce):
        return None
    shapes = {_ANCHOR: anchor.shape, _FULL: anchor.inputs[0].shape}
    if not all(same(x.shape, shapes[str(orders[x])]) for x in inside):
        return None
    if is_elementwise and same(node.shape, shapes[_FULL]):
        return _FULL
    if isinstance(op, Reduce) and op.axes == anchor.op.axes and first == _FULL and len(group.anchors) < _REDUCTIONS:
        return _ANCHOR
    return None
