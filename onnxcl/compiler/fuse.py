"""Decide which nodes share a kernel, and so which tensors are ever stored.

Once the anchors have their members, whatever is left is computed inside the kernels that read it, unless that would
repeat real work.
"""

import math
from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

from onnxcl.codegen.group import Group, is_literal, read_spread
from onnxcl.compiler.anchors import NODES, join_anchors, tensor_count
from onnxcl.graph.contractions import (
    Attend,
    AttendInParts,
    Contract,
    JoinParts,
    MatrixVector,
    Mix,
    PanelProduct,
    Scores,
)
from onnxcl.graph.dims import hint, proven, same
from onnxcl.graph.dtypes import is_float
from onnxcl.graph.functions import FUNCTIONS
from onnxcl.graph.graph import Graph
from onnxcl.graph.indexing import MOST_SPREAD
from onnxcl.graph.primitives import Bitcast, Cast, Concat, Constant, Copy, Gather, Input, Iota, Map, Reduce
from onnxcl.graph.quantized import Dequantize, Words
from onnxcl.graph.recurrence import Carried, Iteration, Next, Outcome, Start, loops_of
from onnxcl.graph.searches import Merge, Procedure, SortedScatter, Suppress
from onnxcl.graph.tensor import Tensor
from onnxcl.graph.updates import Write
from onnxcl.graph.views import Pad, Reshape, View
from onnxcl.plan.target import Options

# A device may limit a kernel's arguments to 1,024 bytes, and each tensor takes 16.
TENSORS = 60
_VIEWS = 10  # between a kernel and its memory: each makes the index arithmetic longer
_ENDS = 6  # values of a loop that one kernel writes
_FEW = 4  # integers that are computed wherever they are needed
_REPEATS = 4  # how often a cheap node may be computed


class Use(NamedTuple):
    """One way in which a kernel reads a node."""

    group: Group
    path: tuple[Tensor, ...] = ()  # the nodes on the way that change the index
    repeats: float = 1  # reads of each element
    addressed: bool = False  # whether the template needs it in memory, behind views at most
    branches: tuple[int, ...] = ()  # the input taken at each of them, since one tensor may be several inputs
    spread: int = 1  # how much longer the path's reshapes make the index
    unpacks: bool = False  # whether it is `addressed`, but may also be packed weights


def fuse(graph: Graph, options: Options) -> list[Group]:
    loops, scores = loops_of(graph.nodes), _unstored_scores(graph)
    counts = graph.uses()
    homes, latest = join_anchors(graph, counts, loops, scores, options)
    groups = list(dict.fromkeys(homes.values()))
    tensors = defaultdict[Group, int](int, {group: tensor_count(group, counts) for group in groups})
    uses = defaultdict[Tensor, dict[Use, None]](dict)
    results = set(graph.outputs.values()) | {x for x in graph.nodes if isinstance(x.op, Start | Next)}
    ends: dict[Hashable, Group] = {}
    roots: dict[Group, tuple[int, Tensor]] = {}  # of each elementwise kernel: its number, and its last node
    spare = _spare_members(graph, homes) | _gathered(graph, homes)

    def host(node: Tensor, readers: list[Use]) -> Group | None:
        """An elementwise kernel that can store `node` beside its own results, and so share their work."""
        if isinstance(node.op, Start | Next):  # nothing in a loop waits for these
            home = ends.get(kind := (isinstance(node.op, Next), node.op.loop, str(node.shape)))
            if home is None or len(home.outputs) >= _ENDS:
                groups.append(home := Group(loop=loops.get(node)))
            ends[kind] = home
            return home
        if not isinstance(node.op, Map) or not readers or any(use.group not in roots for use in readers):
            return None
        # The first reader to run, and only if it waits for no more than the node does: that keeps out cycles.
        home = max((use.group for use in readers), key=lambda group: roots[group][0])
        root, own = roots[home][1], [use for use in readers if use.group is home]
        if own != [Use(home)] or not same(root.shape, node.shape) or (root in loops) != (node in loops):
            return None
        has_room = len(home.nodes) < NODES and tensors[home] < TENSORS
        return home if has_room and (own == readers or latest[root] == latest[node]) else None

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
            or _is_addressed_through(node, use)
            or (
                options.fuse
                and node not in results
                and _may_inline(node, use, readers, home is not None, node in spare, tensors[use.group] + extra)
            )
        ]
        if node in results or len(inlined) < len(readers):
            # Once it is stored anyway, others may as well read it.
            inlined = [use for use in inlined if use.group is home or _is_addressed_through(node, use)]
            if home is None and options.fuse:
                home = host(node, readers)
            if home is None:
                groups.append(home := Group(loop=loops.get(node)))
                if not isinstance(node.op, Write):
                    roots[home] = len(roots), node
            tensors[home] += 1 if home.outputs else 2
            home.outputs.insert(0, node)
            inlined.append(Use(home))
        for use in inlined:
            if node not in use.group.nodes and node not in use.group.members:
                tensors[use.group] += extra
            use.group.nodes.add(node)
            for position, x in enumerate(node.inputs):
                uses[x][_through(node, position, use)] = None
    return [group for group in groups if group.outputs]


def _is_addressed_through(node: Tensor, use: Use) -> bool:
    """Whether a template that needs memory can reach it behind this node."""
    return (use.addressed and isinstance(node.op, View | Words)) or (use.unpacks and isinstance(node.op, Dequantize))


def _unstored_scores(graph: Graph) -> set[Tensor]:
    """Attention's scores, and what follows from them up to its softmax."""
    scores: set[Tensor] = set()
    for node in graph.nodes:
        if isinstance(node.op, Scores) or (not isinstance(node.op, Attend) and scores.intersection(node.inputs)):
            scores.add(node)
    return scores


def _spare_members(graph: Graph, homes: dict[Tensor, Group]) -> set[Tensor]:
    """Cheap functions of members that their kernel stores anyway, so that a reader can compute them again."""
    stored = set(graph.outputs.values())
    for node in reversed(graph.nodes):
        if isinstance(node.op, Reshape) and node in stored:
            stored.update(node.inputs)
        stored.update(x for x in node.inputs if x in homes and homes[x] is not homes.get(node))
    spare: set[Tensor] = set()
    for node, home in homes.items():
        is_cheap = isinstance(node.op, Reshape) or _is_cheap(node)
        if is_cheap and all(x in stored or x in spare for x in node.inputs if homes.get(x) is home):
            spare.add(node)
    return spare


def _gathered(graph: Graph, homes: dict[Tensor, Group]) -> set[Tensor]:
    """Gathers of floats, and cheap functions of those alone, as in an interpolation."""
    found: set[Tensor] = set()
    for node in (node for node in graph.nodes if node not in homes and is_float(node.dtype)):
        large = _large_inputs(node)
        if isinstance(node.op, Gather) or (_is_cheap(node) and large and large <= found):
            found.add(node)
    return found


def _may_inline(node: Tensor, use: Use, readers: list[Use], is_member: bool, is_spare: bool, tensors: int) -> bool:
    op = node.op
    if use.addressed or (node not in use.group.nodes and (len(use.group.nodes) >= NODES or tensors > TENSORS)):
        return False
    if isinstance(op, View | Iota | Iteration) or op == Map("recall"):
        return len(use.path) < _VIEWS and len(readers) <= NODES and use.spread * read_spread(node) <= MOST_SPREAD
    repeats = sum(reader.repeats for reader in readers)
    if is_member or isinstance(op, Copy):
        # A scaled cotangent has two readers in a normalisation's gradient, and both may as well read it unscaled.
        return is_spare and repeats <= (2 if _is_cheap(node) and len(_large_inputs(node)) == 1 else 1)
    few = _FEW if len(use.path) < _FEW else 1  # behind many views, each of several would be computed in many ways
    if (_is_cheap(node) or isinstance(op, Cast)) and not is_float(node.dtype) and proven(few - node.size):
        return True  # an index, such as an iteration's
    is_interpolated = is_spare and all(any(isinstance(x.op, Gather) for x in reader.path) for reader in readers)
    if isinstance(op, Cast | Bitcast) or (_is_cheap(node) and len(_large_inputs(node)) <= 1) or is_interpolated:
        return repeats <= _REPEATS
    return repeats <= 1


def _is_cheap(node: Tensor) -> bool:
    return isinstance(node.op, Map) and FUNCTIONS[node.op.function].cheap


def _large_inputs(node: Tensor) -> set[Tensor]:
    return {x for x in node.inputs if not is_literal(x) and hint(x.size) * _REPEATS > hint(node.size)}


def _through(node: Tensor, position: int, use: Use) -> Use:
    """How the kernel reads one of a node's inputs, given how it reads the node."""
    x = node.inputs[position]
    if isinstance(node.op, Contract):
        is_loaded = position == 1 and node.op.right is not None and node.op.problem.operands == "fp32"
        return Use(use.group, addressed=True, unpacks=is_loaded)
    if isinstance(node.op, PanelProduct):
        return Use(use.group, addressed=True)
    if isinstance(node.op, MatrixVector):
        return Use(use.group, (x,), _REPEATS)
    if isinstance(node.op, Write | JoinParts):
        return use._replace(path=(*use.path, node), addressed=isinstance(node.op, JoinParts))
    if isinstance(node.op, Scores) and position == 0 and isinstance(use.group.anchors[0].op, AttendInParts):
        return Use(use.group, (x,))  # a few queries are cheaper to compute for each part than to store
    if isinstance(node.op, Mix) and position > 0:
        return Use(use.group, (x,), repeats=0)  # read so seldom that nothing is worth storing for it
    if isinstance(node.op, Merge) and position == 0:
        return Use(use.group, (x,), math.inf)  # keys are searched
    if isinstance(node.op, Suppress) and position > 0:
        return Use(use.group, (x,), repeats=0)  # only the boxes that come to be compared are read
    if isinstance(node.op, Reduce | Mix | Procedure) or (isinstance(node.op, Attend) and position != 1):
        return Use(use.group)
    if isinstance(node.op, Scores | Attend):
        return Use(use.group, (x,), _REPEATS)
    if isinstance(node.op, SortedScatter) and position == 1:
        return use._replace(path=(*use.path, node), repeats=math.inf)  # keys are searched
    if node in use.group.members and x in use.group.members:
        return Use(use.group)
    if not isinstance(node.op, View | Concat | Gather | SortedScatter) and same(x.shape, node.shape):
        return use
    growth = 1 if isinstance(node.op, Concat | Pad) else max(1, hint(node.size) / max(hint(x.size), 1))
    return use._replace(
        path=(*use.path, node),
        repeats=use.repeats * growth,
        branches=(*use.branches, position if isinstance(node.op, Concat | Gather | SortedScatter) else 0),
        spread=use.spread * read_spread(node),
    )


def _extra_tensors(node: Tensor) -> int:
    """How many more arguments a kernel needs when it computes the node rather than reading it."""
    flags = 1 if isinstance(node.op, Gather) else 0  # for an index that is out of range
    return max(0, len({x for x in node.inputs if not is_literal(x)}) - 1) + flags
