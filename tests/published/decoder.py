"""A small GPT-2 with a key-value cache, spelt as PyTorch's exporter spells it: every size comes from a Shape node."""

from itertools import count

import numpy as np
import onnx
from onnx import TensorProto
from onnx.helper import make_graph, make_model, make_node, make_opsetid, make_tensor_value_info

LAYERS, HEADS, WIDTH, VOCABULARY, POSITIONS = 2, 4, 64, 211, 128
DEPTH = WIDTH // HEADS
CACHE = [(f"past_key_values.{n}.{part}", f"present.{n}.{part}") for n in range(LAYERS) for part in ("key", "value")]


class Exporter:
    def __init__(self):
        self.nodes, self.weights, self._numbers, self._random = [], [], count(), np.random.default_rng(0)

    def op(self, kind, *inputs, outputs=None, **attributes):
        """Inputs that are not names become Constant nodes."""
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        outputs = outputs or [f"{kind}_{next(self._numbers)}"]
        self.nodes.append(make_node(kind, names, outputs, **attributes))
        return outputs[0]

    def constant(self, value):
        value = np.asarray(value)
        return self.op(
            "Constant", value=onnx.numpy_helper.from_array(value.astype("f4" if value.dtype == "f8" else "i8"))
        )

    def stored(self, array):
        self.weights.append(onnx.numpy_helper.from_array(array, f"weight_{next(self._numbers)}"))
        return self.weights[-1].name

    def weight(self, *shape, scale=0.2, mean=0.0):
        return self.stored(self._random.normal(mean, scale, shape).astype(np.float32))

    def size(self, x, axis):
        return self.op("Gather", self.op("Shape", x), axis, axis=0)

    def listed(self, *sizes):
        return self.op("Concat", *(self.op("Unsqueeze", size, [0]) for size in sizes), axis=0)

    def linear(self, x, inputs, outputs):
        rows = self.op("Reshape", x, self.listed(-1, self.size(x, -1)))
        y = self.op("Gemm", rows, self.weight(inputs, outputs), self.weight(outputs, scale=0.02))
        return self.op("Reshape", y, self.listed(self.size(x, 0), self.size(x, 1), outputs))

    def norm(self, x):
        op = self.op
        centred = op("Sub", x, op("ReduceMean", x, axes=[-1]))
        deviation = op("Sqrt", op("Add", op("ReduceMean", op("Pow", centred, 2.0), axes=[-1]), 1e-5))
        return op("Add", op("Mul", op("Div", centred, deviation), self.weight(WIDTH, mean=1)), self.weight(WIDTH))

    def gelu(self, x):
        op = self.op
        inner = op("Mul", op("Add", x, op("Mul", op("Pow", x, 3.0), 0.044715)), 0.7978845608)
        return op("Mul", op("Mul", x, 0.5), op("Add", op("Tanh", inner), 1.0))

    def heads(self, x):
        split = self.op("Reshape", x, self.listed(self.size(x, 0), self.size(x, 1), HEADS, DEPTH))
        return self.op("Transpose", split, perm=[0, 2, 1, 3])

    def attention(self, x, layer, triangle, padding):
        op, parts = self.op, [f"{part}_{layer}" for part in "qkv"]
        op("Split", self.linear(x, WIDTH, 3 * WIDTH), [WIDTH] * 3, outputs=parts, axis=2)
        query, *fresh = map(self.heads, parts)
        key, value = (
            op("Concat", past, new, outputs=[present], axis=-2)
            for (past, present), new in zip(CACHE[2 * layer : 2 * layer + 2], fresh, strict=True)
        )
        depth = op("Cast", self.size(value, -1), to=TensorProto.FLOAT)
        scores = op("Div", op("MatMul", query, op("Transpose", key, perm=[0, 1, 3, 2])), op("Pow", depth, 0.5))
        keys = self.size(key, -2)
        rows = op("Slice", triangle, self.listed(op("Sub", keys, self.size(query, -2))), self.listed(keys), [2], [1])
        causal = op("Cast", op("Slice", rows, [0], self.listed(keys), [3], [1]), to=TensorProto.BOOL)
        scores = op("Add", op("Where", causal, scores, -3.4028234e38), padding)
        y = op("Transpose", op("MatMul", op("Softmax", scores, axis=-1), value), perm=[0, 2, 1, 3])
        return self.linear(op("Reshape", y, self.listed(self.size(y, 0), self.size(y, 1), WIDTH)), WIDTH, WIDTH)


def export():
    e = Exporter()
    op, past = e.op, e.size(CACHE[0][0], -2)
    positions = op("Unsqueeze", op("Range", past, op("Add", e.size("input_ids", 1), past), 1), [0])
    x = op("Gather", e.weight(VOCABULARY, WIDTH, scale=1), "input_ids")
    x = op("Add", x, op("Gather", e.weight(POSITIONS, WIDTH, scale=1), positions))
    mask = op("Unsqueeze", op("Reshape", "attention_mask", e.listed(e.size("input_ids", 0), -1)), [1, 2])
    padding = op("Mul", op("Sub", 1.0, op("Cast", mask, to=TensorProto.FLOAT)), -3.4028234e38)
    triangle = e.stored(np.tri(POSITIONS, dtype=np.uint8)[None, None])
    for layer in range(LAYERS):
        x = op("Add", e.attention(e.norm(x), layer, triangle, padding), x)
        x = op("Add", x, e.linear(e.gelu(e.linear(e.norm(x), WIDTH, 4 * WIDTH)), 4 * WIDTH, WIDTH))
    op("MatMul", e.norm(x), e.weight(WIDTH, VOCABULARY), outputs=["logits"])
    inputs = [
        make_tensor_value_info("input_ids", TensorProto.INT64, ["batch", "sequence"]),
        make_tensor_value_info("attention_mask", TensorProto.INT64, ["batch", "total"]),
        *(make_tensor_value_info(name, TensorProto.FLOAT, ["batch", HEADS, "past", DEPTH]) for name, _ in CACHE),
    ]
    outputs = [
        make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", "sequence", VOCABULARY]),
        *(make_tensor_value_info(name, TensorProto.FLOAT, ["batch", HEADS, "total", DEPTH]) for _, name in CACHE),
    ]
    graph = make_graph(e.nodes, "decoder", inputs, outputs, e.weights)
    return make_model(graph, opset_imports=[make_opsetid("", 14)], ir_version=8)


def generate(execute, prompt, steps):
    """Yields each step's greedy tokens and outputs. The cache goes back in just as `execute` returned it."""
    tokens, total = np.int64(prompt), 0
    cache = {past: np.zeros((len(tokens), HEADS, 0, DEPTH), np.float32) for past, _ in CACHE}
    for _ in range(steps):
        total += tokens.shape[1]
        outputs = execute({"input_ids": tokens, "attention_mask": np.ones((len(tokens), total), np.int64), **cache})
        tokens = np.asarray(outputs["logits"])[:, -1:].argmax(-1)
        cache = {past: outputs[present] for past, present in CACHE}
        yield tokens[:, 0].tolist(), outputs
