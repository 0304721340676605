"""Find attention where an export has spelled it out, so that a matrix unit can take it whole."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from onnxcl.codegen.attention import BLOCK, ITEMS, pitch
from onnxcl.compiler.products import operands_for
from onnxcl.graph.contractions import Attend, Scores
from onnxcl.graph.dims import hint, same
from onnxcl.graph.graph import Graph
from onnxcl.graph.node import coming_from
from onnxcl.graph.primitives import Cast, Map, MatMul, Reduce
from onnxcl.graph.tensor import Tensor, concat
from onnxcl.graph.views import Pad, View
from onnxcl.plan.target import Target

_STEPS = 8  # elementwise nodes between the scores and the softmax


class Match(NamedTuple):
    scores: Tensor
    logits: Tensor


def find_attention(graph: Graph, target: Target) -> Graph:
    uses = graph.uses()
    matches = {node: match for node in graph.nodes if (match := _match(node, uses, target))}
    # One product cannot be both the end of one attention and the start of the next.
    matches = {node: match for node, match in matches.items() if match.scores not in matches}
    scores = {match.scores for match in matches.values()}
    siblings: dict[Tensor, list[Tensor]] = {}
    for node, match in matches.items():
        layers = [layer for x in (*match.scores.inputs, node.inputs[1]) if (layer := _projection(x, uses))]
        forms = {(_product(layer).inputs[0], layer.op, layer.rank) for layer in layers}
        if len(layers) > 1 and len(forms) == 1:
            siblings |= dict.fromkeys(layers, layers)
    built: dict[Tensor, Tensor] = {}
    merged: dict[Tensor, Tensor] = {}

    def side(x: Tensor) -> tuple[Tensor, float]:
        """A merged layer is stored before it is scaled, and then scaling the scores is cheaper."""
        layer = _projection(x, uses)
        return _unscaled(x, layer, built) if layer is not None and layer in siblings else (built[x], 1)

    def replace(node: Tensor, inputs: list[Tensor]) -> Tensor:
        if node in scores:
            sides, factors = zip(*map(side, node.inputs), strict=True)
            queries, keys = (x.broadcast_to((*node.shape[:-2], *x.shape[-2:])) for x in sides)
            product, factor = Tensor.make(Scores(), queries, keys.move_axis(-1, -2)), math.prod(factors)
            return (product if factor == 1 else product * factor).cast(node.dtype)
        if node in matches:
            logits, values = built[matches[node].logits], inputs[1]
            values = values.broadcast_to((*node.shape[:-2], *values.shape[-2:]))
            with coming_from((*node.inputs[0].origin, *node.origin)):
                return Tensor.make(Attend(operands_for(logits, values, target)), logits, values).cast(node.dtype)
        if node in siblings:
            layers = siblings[node]
            start = sum(layer.shape[-1] for layer in layers[: layers.index(node)])
            if layers[0] not in merged:
                merged[layers[0]] = _merged(layers, built[_product(node).inputs[0]])
            return merged[layers[0]].slice(-1, start, node.shape[-1])
        return Tensor.make(node.op, *inputs)

    return graph.rewrite(lambda node, inputs: built.setdefault(node, replace(node, inputs))) if matches else graph


def _match(node: Tensor, uses: Counter[Tensor], target: Target) -> Match | None:
    if not isinstance(node.op, MatMul) or (logits := _softmax_input(node.inputs[0], uses)) is None:
        return None
    if uses[logits] != 2 or (scores := _scores(logits, uses, _STEPS)) is None:
        return None
    depth, width = scores.inputs[0].shape[-1], node.shape[-1]
    if not (isinstance(depth, int) and isinstance(width, int) and same(node.shape[:-1], logits.shape[:-1])):
        return None
    operands = operands_for(logits, node.inputs[1], target)
    local_bytes = 4 * BLOCK * (pitch(depth, operands) + pitch(width, operands))
    fits = max(depth, width) <= 128 and local_bytes <= target.local_bytes and target.group_size >= ITEMS
    # With few queries, as in a decoder's step, most of a block of them would be wasted.
    suits = operands != "fp32" and depth % 16 == width % 32 == 0 and hint(node.shape[-2]) >= 4
    return Match(scores, logits) if fits and suits and node.dtype == scores.dtype else None


def _softmax_input(node: Tensor, uses: Counter[Tensor]) -> Tensor | None:
    """`x`, if `node` is `exp(x - max(x)) / sum(exp(x - max(x)))` over the last axis, and nothing else reads a part."""
    if isinstance(node.op, Cast) and uses[node] == 1:
        (node,) = node.inputs
    if node.op != Map("div") or node.inputs[0].op != Map("exp") or node.inputs[0].inputs[0].op != Map("sub"):
        return None
    powers, total = node.inputs
    (shifted,), last = powers.inputs, (node.rank - 1,)
    x, peak = shifted.inputs
    is_total = total.op == Reduce("add", last) and total.inputs == (powers,)
    is_peak = peak.op == Reduce("max", last) and peak.inputs == (x,)
    is_private = uses[powers] == 2 and all(uses[part] == 1 for part in (node, total, shifted, peak))
    return x if is_total and is_peak and is_private else None


def _scores(node: Tensor, uses: Counter[Tensor], steps: int) -> Tensor | None:
    """The product that `node` is an elementwise function of, if nothing else reads it or a step on the way."""
    if isinstance(node.op, MatMul):
        return node
    if not steps or not isinstance(node.op, Map | Cast):
        return None
    found = (_scores(x, uses, steps - 1) for x in node.inputs if uses[x] == 1 and same(x.shape, node.shape))
    return next(filter(None, found), None)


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
