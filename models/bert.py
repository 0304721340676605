"""BERT's encoder, spelt as PyTorch exports it at opset 17, with seeded weights.

The sizes are computed from Shape nodes, and attention and GELU are written out, because that is what a runtime meets.
"""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from onnxcl.models.seeding import BIAS, EMBEDDING, SCALE, Recipe, add_weight

BERT = "bert-base"


@dataclass(frozen=True)
class Sizes:
    layers: int = 12
    width: int = 768
    heads: int = 12
    vocabulary: int = 30522
    positions: int = 512


BASE = Sizes()


def bert(seed: int = 0, sizes: Sizes = BASE, classes: int | None = None) -> onnx.ModelProto:
    """From "input_ids" and "attention_mask" (batch, sequence) to "last_hidden_state" (batch, sequence, width).

    With `classes`, it has BERT's pooler and a classifier, and gives "logits" (batch, classes) instead.
    """
    model = helper.make_model(onnx.GraphProto(name=BERT), opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    graph, axes = model.graph, ["batch", "sequence"]
    graph.input.extend(
        helper.make_tensor_value_info(x, TensorProto.INT64, axes) for x in ("input_ids", "attention_mask")
    )
    builder = _Builder(graph, sizes, np.random.default_rng(seed))
    mask, x = builder.mask("attention_mask"), builder.embed("input_ids")
    for _ in range(sizes.layers):
        x = builder.feed_forward(builder.attend(x, mask))
    if classes:
        builder.classify(x, classes)
        graph.output.append(helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", classes]))
    else:
        graph.output.append(helper.make_tensor_value_info("last_hidden_state", TensorProto.FLOAT, [*axes, sizes.width]))
    graph.node[-1].output[0] = graph.output[0].name
    return model


def bert_feed(batch: int, tokens: int = 128, sizes: Sizes = BASE) -> dict[str, NDArray[np.int64]]:
    """Seeded sentences. Each ends in some padding, so that a runtime which ignores the mask is caught."""
    rng = np.random.default_rng(0)
    last_tokens = rng.integers(tokens // 2, max(tokens - 1, tokens // 2 + 1), (batch, 1))
    mask = (np.arange(tokens) <= last_tokens).astype(np.int64)
    return {"input_ids": rng.integers(1, sizes.vocabulary, (batch, tokens)) * mask, "attention_mask": mask}


class _Builder:
    def __init__(self, graph: onnx.GraphProto, sizes: Sizes, rng: np.random.Generator) -> None:
        self._graph, self._sizes, self._rng = graph, sizes, rng
        self._numbers = itertools.count()

    def mask(self, attention_mask: str) -> str:
        """0 for a token, and the most negative number for padding."""
        for axis in (1, 2):
            attention_mask = self._node("Unsqueeze", attention_mask, self._integers([axis]))
        padding = self._node("Sub", self._float(1), self._node("Cast", attention_mask, to=TensorProto.FLOAT))
        return self._node("Mul", padding, self._float(float(np.finfo(np.float32).min)))

    def embed(self, ids: str) -> str:
        sizes, (batch, length) = self._sizes, self._leading_sizes(ids)
        positions, zeros = (
            self._node("Slice", self._integers([row]), self._integers([0]), length, self._integers([1]))
            for row in (list(range(sizes.positions)), [0] * sizes.positions)
        )
        token_types = self._node("Expand", zeros, self._node("Concat", batch, length, axis=0))
        words, types, places = (
            self._node("Gather", self._weight(EMBEDDING, rows, sizes.width), indices)
            for rows, indices in ((sizes.vocabulary, ids), (2, token_types), (sizes.positions, positions))
        )
        return self._normalize(self._node("Add", words, types), places)

    def attend(self, x: str, mask: str) -> str:
        width, depth = self._sizes.width, self._sizes.width // self._sizes.heads
        query, key, value = (
            self._node("Transpose", self._reshape(self._dense(x, width, width), self._sizes.heads, depth), perm=perm)
            for perm in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
        )
        scores = self._node("Div", self._node("MatMul", query, key), self._float(math.sqrt(depth)))
        weights = self._node("Softmax", self._node("Add", scores, mask), axis=-1)
        heads = self._node("Transpose", self._node("MatMul", weights, value), perm=[0, 2, 1, 3])
        # Small branches, or the tokens would all be alike after twelve layers, and mistakes would not show.
        return self._normalize(self._dense(self._reshape(heads, width), width, width, gain=0.3), x)

    def feed_forward(self, x: str) -> str:
        width = self._sizes.width
        wide = self._dense(x, width, 4 * width)
        gate = self._node("Add", self._node("Erf", self._node("Div", wide, self._float(math.sqrt(2)))), self._float(1))
        gelu = self._node("Mul", self._node("Mul", wide, gate), self._float(0.5))
        return self._normalize(self._dense(gelu, 4 * width, width, gain=0.5), x)

    def classify(self, x: str, classes: int) -> str:
        width, first_token = self._sizes.width, self._node("Gather", x, self._integers(0), axis=1)
        return self._dense(self._node("Tanh", self._dense(first_token, width, width)), width, classes)

    def _dense(self, x: str, inputs: int, outputs: int, gain: float = 1) -> str:
        product = self._node("MatMul", x, self._weight(Recipe(0, gain / math.sqrt(inputs)), inputs, outputs))
        return self._node("Add", self._weight(BIAS, outputs), product)

    def _normalize(self, x: str, residual: str) -> str:
        scale, bias = (self._weight(recipe, self._sizes.width) for recipe in (SCALE, BIAS))
        return self._node("LayerNormalization", self._node("Add", x, residual), scale, bias, axis=-1, epsilon=1e-12)

    def _reshape(self, x: str, *trailing: int) -> str:
        sizes = (*self._leading_sizes(x), *(self._integers([size]) for size in trailing))
        return self._node("Reshape", x, self._node("Concat", *sizes, axis=0))

    def _leading_sizes(self, x: str) -> list[str]:
        sizes = (self._node("Gather", self._node("Shape", x), self._integers(axis), axis=0) for axis in (0, 1))
        return [self._node("Unsqueeze", size, self._integers([0])) for size in sizes]

    def _node(self, op: str, *inputs: str, **attributes: Any) -> str:
        name = f"{op}_{next(self._numbers)}"
        self._graph.node.append(helper.make_node(op, inputs, [f"{name}_output"], name, **attributes))
        return f"{name}_output"

    def _integers(self, values: Any) -> str:
        return self._node("Constant", value=numpy_helper.from_array(np.array(values, np.int64)))

    def _float(self, value: float) -> str:
        return self._node("Constant", value=numpy_helper.from_array(np.array(value, np.float32)))

    def _weight(self, recipe: Recipe, *shape: int) -> str:
        name = f"weight_{next(self._numbers)}"
        add_weight(self._graph, name, recipe.draw(self._rng, shape))
        return name
