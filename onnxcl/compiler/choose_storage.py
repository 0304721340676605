"""Choose how floats are kept in memory, where that is not as their own type. Arithmetic on them is always float32."""

import numpy as np

from onnxcl.codegen.group import Group
from onnxcl.graph.contractions import Attend, Contract, Mix, PanelProduct, Scores
from onnxcl.graph.dtypes import (
    AS_FLOAT16,
    AS_FLOAT32,
    AS_TFLOAT32,
    AS_UPPER_HALF,
    FLOAT16,
    FLOAT32,
    Data,
    Element,
    fits_float16,
)
from onnxcl.graph.graph import Graph
from onnxcl.graph.halves import ROUNDINGS, STORAGE, common_half
from onnxcl.graph.primitives import Bitcast, Cast, Map, Reduce, is_arithmetic
from onnxcl.graph.recurrence import Slot
from onnxcl.graph.searches import Scatter, SortedScatter
from onnxcl.graph.tensor import Tensor
from onnxcl.plan.target import Target
from onnxcl.storage.container import evict

_LARGE = 65536  # elements: a smaller constant costs no bandwidth, and may be a coordinate or a statistic
_MILD = (Map("add"), Map("sub"), Map("mul"), Map("max"), Map("min"))


def choose_storage(graph: Graph, groups: list[Group], target: Target) -> dict[Tensor, Element]:
    narrowed = _upcast(graph, target) | _rounded(graph, groups, target) | _narrowed(graph, groups, target)
    widened = {x: AS_FLOAT32 for x in _computed_halves(graph) if x not in narrowed}
    return widened | {x: row for x, row in narrowed.items() if x.dtype == FLOAT32}


def _computed_halves(graph: Graph) -> set[Tensor]:
    """The float16 tensors that may be out of a half's range on the way to a result that is not, as a square is.

    Weights, inputs and whatever only moves or picks their elements are halves exactly.
    """
    found: set[Tensor] = set()
    for node in (x for x in graph.nodes if x.dtype == FLOAT16 and not isinstance(x.op, Slot | Bitcast)):
        accumulates = isinstance(node.op, Scatter | SortedScatter) and node.op.function is not None
        if is_arithmetic(node.op) or accumulates or not found.isdisjoint(node.inputs):
            found.add(node)
    return found.difference(graph.outputs.values())


def _upcast(graph: Graph, target: Target) -> dict[Tensor, Element]:
    """Weights that were bfloat16 before their export, as most language models' were, lose nothing in half the bytes.

    Widening them costs a product with many rows about 8%, so that pays only in a decoder.
    """
    if target.backend != "cpu" or not target.keeps_cache:
        return {}
    wide = _kept_wide(graph, target)
    known = {x: x.value for x in graph.nodes if x.value is not None and x.dtype == FLOAT32 and x not in wide}
    return {x: AS_UPPER_HALF for x, value in known.items() if value.size >= _LARGE and _has_empty_halves(value)}


def _has_empty_halves(values: Data) -> bool:
    """Most weights that use all of their bits show it in their first few."""
    bits = values.view(np.uint32)
    if (bits.flat[:64] & 0xFFFF).any():
        return False
    used = np.bitwise_or.reduce(bits, None)
    evict(values)
    return not used & 0xFFFF


def _rounded(graph: Graph, groups: list[Group], target: Target) -> dict[Tensor, Element]:
    """What 16 bits hold exactly. A loop's slots share a buffer, so they all keep their own type."""
    if not any(x.op in ROUNDINGS for x in graph.nodes):
        return {}
    stored = {x for group in groups for x in group.outputs if not isinstance(x.op, Slot)} - _kept_wide(graph, target)
    return {x: STORAGE[half] for x in stored if (half := common_half(x))}


def _kept_wide(graph: Graph, target: Target) -> set[Tensor]:
    """A CPU's templates read the left side of a product one scalar at a time, which is far slower from halves."""
    products = [x for x in graph.nodes if isinstance(x.op, Contract | PanelProduct) and target.backend == "cpu"]
    return {*graph.outputs.values(), *(x.inputs[0].base for x in products)}


def _narrowed(graph: Graph, groups: list[Group], target: Target) -> dict[Tensor, Element]:
    """What the precision, or a tensor core, wants in fewer bits."""
    contractions = [(x.op, x.inputs[0].base, x.inputs[1].base) for x in graph.nodes if isinstance(x.op, Contract)]
    chosen: dict[Tensor, Element] = {}
    if half := STORAGE.get(target.options.precision):
        weights = [right for _, _, right in contractions]
        weights += [x for x in graph.nodes if x.value is not None and x.value.size >= _LARGE and not _is_whole(x.value)]
        known = {x: x.value for x in weights if x.value is not None and x.dtype == FLOAT32}
        chosen |= {x: half for x, value in known.items() if half is not AS_FLOAT16 or fits_float16(value)}
        results = (x for group in groups if _is_layer(group) for x in group.outputs if _is_activation(x))
        chosen |= {x: half for x in results if half is AS_FLOAT16 or x.dtype == FLOAT32}
        # Winograd's method would magnify the rounding of its mixed weights.
        mixed = [right for _, left, right in contractions if isinstance(left.op, Mix)]
        for x in (*_kept_wide(graph, target), *mixed):
            chosen.pop(x, None)
    for op, *sides in contractions:
        if target.is_on_unit(op.tile):
            chosen |= dict.fromkeys(sides, AS_FLOAT16 if op.problem.operands == "fp16" else AS_TFLOAT32)
    in_halves = target.units and target.options.precision == "fp16"
    for node in (x for x in graph.nodes if isinstance(x.op, Scores | Attend) and in_halves):
        factors = node.inputs if isinstance(node.op, Scores) else node.inputs[1:2]
        chosen |= {x.base: AS_FLOAT16 for x in factors if x.dtype == FLOAT16}
    return chosen


def _is_whole(values: Data) -> bool:
    """Whether a constant looks like a table of numbers or places, which must stay exact."""
    return values.dtype != FLOAT32 or bool((values == values.round()).all())


def _is_layer(group: Group) -> bool:
    """Whether the group applies weights. Other products, such as attention scores, may meet huge masks."""
    if len(group.anchors) != 1:
        return False
    (anchor,) = group.anchors
    if isinstance(anchor.op, Reduce):
        anchor = anchor.inputs[0]
        return anchor.op == Map("mul") and any(x.value is not None and x.value.size > 1 for x in anchor.inputs)
    if isinstance(anchor.op, Mix):
        return bool(anchor.op.image)
    return (
        len(anchor.inputs) > 1 and anchor.inputs[1].value is not None and not isinstance(anchor.inputs[0].base.op, Mix)
    )


def _is_activation(node: Tensor) -> bool:
    """Whether a layer's result is still of the size of activations: not a square, an exponential or a quotient."""
    if node.dtype == FLOAT16 and isinstance(node.op, Cast):
        node = node.inputs[0].base
    return isinstance(node.op, Contract | Reduce | Mix) or (node.op in _MILD and len(set(node.inputs)) > 1)
