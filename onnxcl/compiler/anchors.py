"""The first half of fusion: each elementwise node joins the anchor that produces its input, to run as that stores."""

from collections import Counter
from collections.abc import Hashable, Mapping

from onnxcl.codegen.group import Group, is_literal
from onnxcl.graph.contractions import Attend, Contract, MatrixVector, Mix, PanelProduct
from onnxcl.graph.dims import same
from onnxcl.graph.graph import Graph
from onnxcl.graph.indexing import MOST_SPREAD, spread
from onnxcl.graph.primitives import Bitcast, Cast, Copy, Map, Reduce
from onnxcl.graph.recurrence import Iteration
from onnxcl.graph.searches import Procedure
from onnxcl.graph.tensor import Tensor
from onnxcl.graph.views import Permute, Reshape
from onnxcl.plan.target import Options

# The anchors whose kernels can store each element anywhere.
Tiled = Contract | PanelProduct | MatrixVector | Attend | Mix
NODES = 100  # in a kernel: build time grows faster than its length
_TENSORS_JOINED = 32  # about half of a kernel's arguments, which leaves the rest for what its loads compute
_REDUCTIONS = 3  # in a kernel: each has its own local memory
_PRODUCTS = 2  # of one vector, in a kernel


def tensor_count(group: Group, uses: Mapping[Tensor, int]) -> int:
    """An upper bound on the arguments for the members: any that is also read from elsewhere may be stored."""
    reads = Counter(x for node in group.members for x in node.inputs if not is_literal(x))
    return len(reads.keys() - group.members) + sum(reads[x] < uses[x] for x in group.members) + 2


def join_anchors(
    graph: Graph, uses: Mapping[Tensor, int], loops: dict[Tensor, Iteration], scores: set[Tensor], options: Options
) -> tuple[dict[Tensor, Group], dict[Tensor, int]]:
    """The group of each anchor, and of each node that can run in an anchor's store; and for every node, the
    number of the latest group that it depends on.

    A node may only join the latest group that it depends on, and only if it depends on it through members alone. That
    keeps the kernels free of cycles. Anchors of one form that wait for the same group share a kernel too.
    """
    homes: dict[Tensor, Group] = {}
    groups: list[Group] = []
    latest: dict[Tensor, int] = {}
    orders: dict[Tensor, Hashable] = {}  # members with equal entries hold an element at the same offset
    spreads: dict[Tensor, int] = {}  # how much longer each member's index is than its anchor's
    siblings: dict[Hashable, int] = {}  # the group of the anchors of one form that wait for one group

    def has_room(group: Group, node: Tensor) -> bool:
        return len(group.members) < NODES and tensor_count(group, uses) + len(node.inputs) < _TENSORS_JOINED

    for node in graph.nodes:
        latest[node] = number = max((latest[x] for x in node.inputs), default=-1)
        inside = [x for x in node.inputs if latest[x] == number] if number >= 0 and node not in scores else []
        order = None
        through_members = (
            options.fuse and inside and all(x in homes and (x in loops) == (node in loops) for x in inside)
        )
        longer = max((spreads[x] * _store_spread(x, node) for x in inside), default=1) if through_members else 1
        if through_members and has_room(groups[number], node) and longer <= MOST_SPREAD:
            order = _order_in(groups[number], node, inside, orders)
        if order is None and isinstance(node.op, Tiled | Reduce | Procedure):
            latest[node], order, longer = len(groups), _ANCHOR, 1
            if options.fuse and (form := _shared_form(node)):
                kind = number, form, loops.get(node) and loops[node].loop
                sibling = groups[siblings[kind]] if kind in siblings else None
                most = _REDUCTIONS if isinstance(node.op, Reduce) else _PRODUCTS
                if sibling is not None and has_room(sibling, node) and len(sibling.anchors) < most:
                    latest[node] = siblings[kind]
                siblings[kind] = latest[node]
            if latest[node] == len(groups):
                groups.append(Group(loop=loops.get(node)))
        if order is not None:
            homes[node], orders[node], spreads[node] = groups[latest[node]], order, longer
            homes[node].members.add(node)
            if isinstance(node.op, Tiled | Reduce | Procedure):
                homes[node].anchors.append(node)
    return homes, latest


def _shared_form(node: Tensor) -> Hashable:
    """Equal for anchors that can share a kernel, as the two products of a gated unit do. None for all others."""
    if isinstance(node.op, Reduce):
        return node.op.axes, str(node.inputs[0].shape)
    if isinstance(node.op, MatrixVector):
        return node.op, node.inputs[0], *node.inputs[4:], str(node.shape)
    return None


def _store_spread(x: Tensor, node: Tensor) -> int:
    return spread(x.shape, node.shape) if isinstance(node.op, Reshape) else 1


_ANCHOR, _FULL = "anchor", "full"  # the order of an anchor's result, and that of a reduction's input


def _order_in(group: Group, node: Tensor, inside: list[Tensor], orders: dict[Tensor, Hashable]) -> Hashable | None:
    """The order of a node's elements if it can join `group`, given its inputs from there."""
    op, anchor, first = node.op, group.anchors[0], orders[inside[0]]
    if isinstance(anchor.op, Procedure) or op == Map("recall"):
        return None
    if isinstance(op, Reshape):
        return first
    if isinstance(op, Permute) and isinstance(anchor.op, Tiled):
        return first, str(inside[0].shape), op.order
    if isinstance(anchor.op, Contract) and anchor.op.problem.transposed:
        return None  # an optimizer follows, and the product has too few work-items to hide its waits for memory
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
