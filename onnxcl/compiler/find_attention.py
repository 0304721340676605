"""Turn attention into one primitive, whose kernel never stores the scores, and merge the layers that feed it."""

import math
from collections import Counter
from collections.abc import Mapping

from onnxcl.codegen.attention import WIDEST_PANEL, fits, padding
from onnxcl.codegen.attention_parts import parts_fit, split_keys
from onnxcl.compiler.match_attention import Arranged, Mask, Match, match_attention
from onnxcl.compiler.products import operands_for
from onnxcl.graph.contractions import Attend, AttendInParts, JoinParts, Scores
from onnxcl.graph.dims import assume, hint, same
from onnxcl.graph.dtypes import FLOAT32, widened
from onnxcl.graph.graph import Graph
from onnxcl.graph.node import coming_from
from onnxcl.graph.primitives import Map, MatMul
from onnxcl.graph.tensor import Tensor, concat, where
from onnxcl.graph.tiles import Precision
from onnxcl.graph.views import Pad, View
from onnxcl.plan.target import Target

_FEW_QUERIES = 3  # for which most of a band would be wasted
_STEP_QUERIES, _STEP_KEYS = 16, 16  # the most heads that share their keys, and the fewest keys for each
_MANY_SCORES = 2**24  # from here on, memory counts for more than the speed of a very wide head


def find_attention(graph: Graph, target: Target) -> Graph:
    uses = graph.uses()
    found = {node: match for node in graph.nodes if (match := match_attention(node, uses))}
    # One product cannot be both the end of one attention and the start of the next.
    found = {node: match for node, match in found.items() if match.scores not in found}
    operands = {node: chosen for node, match in found.items() if (chosen := _operands(node, match, target))}
    ends = {found[node].scores: node for node in operands}
    siblings: dict[Tensor, list[Tensor]] = {}
    for node in operands:
        sides = (*found[node].scores.inputs, node.inputs[0 if found[node].has_values_first else 1])
        layers = [layer for x in sides if (layer := _projection(x, uses))]
        forms = {(_product(layer).inputs[0], layer.op, layer.rank) for layer in layers}
        if len(layers) > 1 and len(forms) == 1:
            siblings |= dict.fromkeys(layers, layers)
    built: dict[Tensor, Tensor] = {}
    merged: dict[Tensor, Tensor] = {}

    def side(x: Tensor) -> tuple[Tensor, float]:
        """A merged layer is stored before it is scaled, and then scaling the scores is cheaper."""
        layer = _projection(x, uses)
        return _unscaled(x, layer, built) if layer is not None and layer in siblings else (built[x], 1)

    def scores(node: Tensor, end: Tensor) -> Tensor:
        (left, right), factors = zip(*map(side, node.inputs), strict=True)
        sides = [x.broadcast_to((*node.shape[:-2], *x.shape[-2:])) for x in (left, right.move_axis(-1, -2))]
        sides = [x.pad_to_multiple(-1, padding(operands[end], target).depth) for x in sides]
        is_swapped = found[end].has_keys_first
        product = _transposed(Tensor.make(Scores(), *(sides[::-1] if is_swapped else sides)), is_swapped)
        return (product if math.prod(factors) == 1 else product * math.prod(factors)).cast(node.dtype)

    def attend(node: Tensor, inputs: list[Tensor]) -> Tensor:
        match = found[node]
        is_swapped = match.has_values_first
        sides = [_arranged(x, built[x.tensor]) for x in (match.logits, match.factor) if x]
        logits, *factor = (_transposed(x, is_swapped) for x in sides)
        values = _transposed(inputs[0 if is_swapped else 1], is_swapped)
        op = Attend(operands[node], int(values.shape[-1]), match.zeros)
        values = values.broadcast_to((*node.shape[:-2], *values.shape[-2:]))
        values = values.pad_to_multiple(-1, padding(op.operands, target).width)
        with coming_from((*node.inputs[1 if is_swapped else 0].origin, *node.origin)):
            if _is_step(node, match) and parts_fit(int(match.scores.inputs[0].shape[-1]), op.columns, target):
                result = _in_parts(op, logits, values, target)
            elif match.mask is None:
                result = Tensor.make(op, logits, values, *factor)
            else:
                kept, any_kept = (_transposed(x, is_swapped) for x in _kept(match.mask, built))
                # A factor of zero would not remove the NaN of a query whose keys are all masked out.
                result = where(any_kept.slice(-1, 0, 1).equal(0), 0, Tensor.make(op, logits, values, kept))
            return _transposed(result, is_swapped).cast(node.dtype)

    def replace(node: Tensor, inputs: list[Tensor]) -> Tensor:
        if node in ends:
            return scores(node, ends[node])
        if node in operands:
            return attend(node, inputs)
        if node in siblings:
            layers = siblings[node]
            start = sum(layer.shape[-1] for layer in layers[: layers.index(node)])
            if layers[0] not in merged:
                merged[layers[0]] = _merged(layers, built[_product(node).inputs[0]])
            return merged[layers[0]].slice(-1, start, node.shape[-1])
        return Tensor.make(node.op, *inputs)

    return graph.rewrite(lambda node, inputs: built.setdefault(node, replace(node, inputs))) if ends else graph


def _operands(node: Tensor, match: Match, target: Target) -> Precision | None:
    """What the fused kernel multiplies, or None where separate kernels are better."""
    if any(widened(x.dtype) != FLOAT32 for x in (node, match.scores, match.logits.tensor)):
        return None
    values = node.inputs[0 if match.has_values_first else 1]
    rows, columns = node.shape[-2:][::-1] if match.has_values_first else node.shape[-2:]
    depth = match.scores.inputs[0].shape[-1]
    if not (isinstance(depth, int) and isinstance(columns, int)):
        return None
    if _is_step(node, match) and parts_fit(depth, columns, target):
        return "fp32"
    if hint(rows) <= _FEW_QUERIES and (isinstance(rows, int) or not target.keeps_cache):
        assume(_FEW_QUERIES - rows)
        return None
    operands = operands_for(match.logits.tensor, values, target) if node.dtype == match.scores.dtype else "fp32"

    def has_room(operands: Precision) -> bool:
        steps = padding(operands, target)
        padded = (math.ceil(size / step) * step for size, step in zip((depth, columns), steps, strict=True))
        return fits(operands, next(padded), next(padded), target)

    if operands != "fp32" and has_room(operands):
        return operands
    is_slower = operands != "fp32" or columns > WIDEST_PANEL
    return "fp32" if has_room("fp32") and not (is_slower and match.scores.size < _MANY_SCORES) else None


def _is_step(node: Tensor, match: Match) -> bool:
    """Whether a few queries meet many more keys, as in a decoder's step."""
    weights = node.inputs[1].shape[:-3:-1] if match.has_values_first else node.inputs[0].shape[-2:]
    rows, keys = weights
    if not isinstance(rows, int) or rows > _STEP_QUERIES or match.factor or match.mask:
        return False
    return not isinstance(keys, int) or keys >= _STEP_KEYS * rows


def _in_parts(op: Attend, logits: Tensor, values: Tensor, target: Target) -> Tensor:
    parts, keys = split_keys(logits.shape, target)
    sums = Tensor.make(AttendInParts(op.operands, op.columns, op.zeros, parts, keys, target.lanes), logits, values)
    return Tensor.make(JoinParts(op.columns, op.zeros, target.lanes), sums)


def _transposed(x: Tensor, is_due: bool) -> Tensor:
    return x.move_axis(-1, -2) if is_due else x


def _arranged(given: Arranged, x: Tensor) -> Tensor:
    """`x` stands in for the given tensor."""
    x = x.widen().broadcast_to(given.shape)
    for view in given.views:
        x = Tensor.make(view, x)
    return x


def _kept(mask: Mask, built: Mapping[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """For each weight, 1 if it is kept and otherwise 0; and the same for whether any of its query's weights is."""
    condition = built[mask.condition.tensor]
    kept = condition if mask.keeps_if else condition.map("not")
    any_kept = kept.cast(FLOAT32).max(mask.key_axis, keepdims=True)
    return _arranged(mask.condition, kept).cast(FLOAT32), _arranged(mask.condition, any_kept)


def _projection(x: Tensor, uses: Counter[Tensor]) -> Tensor | None:
    """The dense layer that `x` is a view of, perhaps scaled."""
    while uses[x] == 1 and (isinstance(x.op, View) or (x.op == Map("mul") and not x.inputs[1].rank)):
        x = x.inputs[0]
    product = _product(x)
    if not isinstance(product.op, MatMul) or uses[x] != 1 or uses[product] != 1:
        return None
    weights, bias = product.inputs[1], x.inputs[1]
    is_dense = weights.value is not None and same(weights.size, weights.shape[-2] * weights.shape[-1])
    has_plain_bias = bias.value is not None and same(bias.shape, (*[1] * (x.rank - 1), x.shape[-1]))
    return x if is_dense and (x is product or has_plain_bias) else None


def _unscaled(x: Tensor, layer: Tensor, built: Mapping[Tensor, Tensor]) -> tuple[Tensor, float]:
    """The same views of `layer` as `x` is, and the factor that they lack. It must not reach any padding."""
    if x is layer or isinstance(x.op, Pad):
        return built[x], 1
    source, factor = _unscaled(x.inputs[0], layer, built)
    if isinstance(x.op, View):
        return Tensor.make(x.op, source), factor
    factor *= math.nan if (number := x.inputs[1].value) is None else float(number)
    return (source, factor) if 2**-20 < abs(factor) < 2**20 else (built[x], 1)


def _product(layer: Tensor) -> Tensor:
    return layer.inputs[0] if layer.op == Map("add") else layer


def _merged(layers: list[Tensor], x: Tensor) -> Tensor:
    """Dense layers of one input as one wider layer."""
    with coming_from(tuple(number for layer in layers for number in layer.origin)):
        result = x @ concat([_product(layer).inputs[1] for layer in layers], -1)
        return result + concat([layer.inputs[1] for layer in layers], -1) if layers[0].op == Map("add") else result
