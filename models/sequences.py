"""A step of a decoder, an LSTM, and the smallest model there is, with seeded weights and inputs."""

import math
from collections.abc import Mapping

import numpy as np
import onnx
from onnx import parser

from onnxcl.graph.dtypes import Data
from onnxcl.models.bert import Sizes
from onnxcl.models.seeding import BIAS, EMBEDDING, SCALE, Recipe, add_weight

Weights = dict[str, tuple[Recipe, tuple[int, ...]]]
DISTILGPT2 = Sizes(layers=6, width=768, heads=12, vocabulary=50257, positions=1024)
_STEPS, _FEATURES = 128, 256

# A # stands for the layer's number.
_DECODER_LAYER = """
    first# = LayerNormalization(x#, first#_scale, first#_shift)
    mixed# = Gemm(first#, mixed#_weight, mixed#_bias)
    heads# = Reshape(mixed#, as_heads)
    query#, key#, value# = Split <axis = 1> (heads#)
    keys# = Concat <axis = 2> (past_keys#, key#)
    values# = Concat <axis = 2> (past_values#, value#)
    across# = Transpose <perm = [0, 1, 3, 2]> (keys#)
    products# = MatMul(query#, across#)
    scores# = Div(products#, root)
    masked# = Add(scores#, padding)
    shares# = Softmax(masked#)
    found# = MatMul(shares#, values#)
    joined# = Flatten(found#)
    attended# = Gemm(joined#, attended#_weight, attended#_bias)
    middle# = Add(x#, attended#)
    second# = LayerNormalization(middle#, second#_scale, second#_shift)
    wide# = Gemm(second#, wide#_weight, wide#_bias)
    cube# = Pow(wide#, three)
    bend# = Mul(cube#, cubic)
    bent# = Add(wide#, bend#)
    angle# = Mul(bent#, slope)
    sign# = Tanh(angle#)
    gate# = Add(sign#, one)
    halved# = Mul(wide#, half)
    gelu# = Mul(halved#, gate#)
    narrow# = Gemm(gelu#, narrow#_weight, narrow#_bias)
"""


def decoder_step(sizes: Sizes = DISTILGPT2) -> onnx.ModelProto:
    """GPT-2 on one new token of each text, with the keys and values of those before it."""
    width, depth, layers = sizes.width, sizes.width // sizes.heads, range(sizes.layers)
    weights: Weights = {
        "words": (EMBEDDING, (sizes.vocabulary, width)),
        "places": (EMBEDDING, (sizes.positions, width)),
        "head": (Recipe(0, 1 / math.sqrt(width)), (width, sizes.vocabulary)),
    }
    for norm in ("last", *(f"{name}{n}" for n in layers for name in ("first", "second"))):
        weights |= {f"{norm}_scale": (SCALE, (width,)), f"{norm}_shift": (BIAS, (width,))}
    for n in layers:
        for name, reads, writes in (("mixed", 1, 3), ("attended", 1, 1), ("wide", 1, 4), ("narrow", 4, 1)):
            weights[f"{name}{n}_weight"] = Recipe(0, 1 / math.sqrt(reads * width)), (reads * width, writes * width)
            weights[f"{name}{n}_bias"] = BIAS, (writes * width,)
    cache = [f"{part}{n}" for n in layers for part in ("keys", "values")]
    past = ", ".join(f"float[batch, {sizes.heads}, past, {depth}] past_{name}" for name in cache)
    present = ", ".join(f"float[batch, {sizes.heads}, total, {depth}] {name}" for name in cache)
    body = "".join(f"{_DECODER_LAYER} x{n + 1} = Add(middle#, narrow#)".replace("#", str(n)) for n in layers)
    text = f"""decoder (int64[batch] token, int64[batch] position, float[batch, 1, 1, total] mask, {past})
        => (float[batch, {sizes.vocabulary}] logits, {present})
        <int64[4] as_heads = {{0, -1, 1, {depth}}}, float root = {{{math.sqrt(depth)}}}, float lowest = {{-3.4e38}},
         float one = {{1}}, float three = {{3}}, float half = {{0.5}}, float cubic = {{0.044715}},
         float slope = {{0.7978845608}}>
    {{
        word = Gather(words, token)
        place = Gather(places, position)
        x0 = Add(word, place)
        hidden = Sub(one, mask)
        padding = Mul(hidden, lowest)
        {body}
        last = LayerNormalization(x{sizes.layers}, last_scale, last_shift)
        logits = MatMul(last, head)
    }}"""
    return _model(text, weights)


def decoder_feed(batch: int, past: int = 127, sizes: Sizes = DISTILGPT2) -> dict[str, Data]:
    """The first token is padding, so that a runtime which ignores the mask is caught."""
    rng, shape = np.random.default_rng(0), (batch, sizes.heads, past, sizes.width // sizes.heads)
    names = [f"past_{part}{n}" for n in range(sizes.layers) for part in ("keys", "values")]
    return {
        "token": rng.integers(sizes.vocabulary, size=batch, dtype=np.int64),
        "position": np.full(batch, past, np.int64),
        "mask": np.tile(np.arange(past + 1) > 0, (batch, 1, 1, 1)).astype(np.float32),
        **{name: rng.standard_normal(shape, np.float32) for name in names},
    }


def lstm() -> onnx.ModelProto:
    """Two layers of 256 cells, over 128 steps."""
    matrix = Recipe(0, 1 / math.sqrt(_FEATURES)), (1, 4 * _FEATURES, _FEATURES)
    weights: Weights = dict.fromkeys(("w1", "r1", "w2", "r2"), matrix)
    weights |= dict.fromkeys(("b1", "b2"), (BIAS, (1, 8 * _FEATURES)))
    text = f"""lstm (float[batch, {_STEPS}, {_FEATURES}] x) => (float[batch, {_STEPS}, {_FEATURES}] y)
        <int64[1] direction = {{1}}>
    {{
        steps = Transpose <perm = [1, 0, 2]> (x)
        first = LSTM <hidden_size = {_FEATURES}> (steps, w1, r1, b1)
        between = Squeeze(first, direction)
        second = LSTM <hidden_size = {_FEATURES}> (between, w2, r2, b2)
        states = Squeeze(second, direction)
        y = Transpose <perm = [1, 0, 2]> (states)
    }}"""
    return _model(text, weights)


def one_node() -> onnx.ModelProto:
    """Its time is the cost of a call."""
    return _model("one_node (float[batch, 16] x) => (float[batch, 16] y) { y = Relu(x) }", {})


def _model(graph: str, weights: Mapping[str, tuple[Recipe, tuple[int, ...]]]) -> onnx.ModelProto:
    model, rng = parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {graph}'), np.random.default_rng(0)
    for name, (recipe, shape) in weights.items():
        add_weight(model.graph, name, recipe.draw(rng, shape))
    return model
