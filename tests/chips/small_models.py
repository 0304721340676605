"""Graphs for the kernels that the built-in networks lack: a decoder's, products of bytes, sorts. Each takes a batch."""

from functools import partial

import numpy as np
from onnx.helper import make_node, tensor_dtype_to_np_dtype

from onnxcl.gradients import gradients
from onnxcl.graph.dims import recording, size_symbol
from onnxcl.graph.dtypes import FLOAT32
from onnxcl.graph.graph import Graph
from onnxcl.graph.node import building
from onnxcl.graph.primitives import Conv, Input, Spec
from onnxcl.graph.tensor import Tensor
from onnxcl.importer.lower import lower
from onnxcl.importer.model import Model
from onnxcl.models import decoders
from onnxcl.training.mixed_precision import mixed
from tests.support import lower_whole, make_model

# With heads of both usual sizes, and matrices that are large enough for a real model's tiles.
PACKED = decoders.Sizes(layers=1, width=2048, heads=16, kv_heads=4, head_size=128, hidden=4096, vocabulary=8192)
HALVES = decoders.Sizes(1, 896, 14, 2, 64, 4864, 8192, has_bias=True)


def decoder_call(sizes, form, is_prompt, batch):
    """With the symbols and the donated cache that a session gives it."""
    model, integers = Model(decoders.decoder(sizes, form)), np.dtype("int64")
    past, tokens = size_symbol("past", 300, least=0), size_symbol("tokens", 128, least=2) if is_prompt else 1
    cache = Spec((batch, sizes.kv_heads, past, sizes.head_size), tensor_dtype_to_np_dtype(form.floats))
    caches = {value.name: cache for value in model.inputs if value.name.startswith("past")}
    specs = {"input_ids": Spec((batch, tokens), integers), "attention_mask": Spec((batch, past + tokens), integers)}
    with recording():
        return lower(model, specs | caches, None, frozenset({"double"}), frozenset(caches)).graph


def quantised_convolutions(batch):
    random, feed = np.random.default_rng(0), {"x0": np.zeros((batch, 3, 112, 112), np.uint8)}
    constants, nodes = {"scale": np.float32(0.02), "zero": np.uint8(3), "none": np.int8(0)}, []
    for n, (features, channels, size) in enumerate([(64, 3, 7), (128, 64, 3), (256, 128, 1)]):
        constants[f"w{n}"] = random.integers(-128, 128, (features, channels, size, size), np.int8)
        inputs = [f"x{n}", "scale", "zero", f"w{n}", "scale", "none", "scale", "zero"]
        nodes.append(make_node("QLinearConv", inputs, [f"x{n + 1}"], pads=[size // 2] * 4, strides=[1 + (n == 0)] * 2))
    return lower_whole(make_model(nodes, feed, nodes[-1].output, constants), feed)


def detections(batch):
    shapes = {"boxes": (batch, 8400, 4), "scores": (batch, 80, 8400), "updates": (batch, 80, 300)}
    feed = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
    nodes = [
        make_node("TopK", ["scores", "most"], ["best", "places"]),
        make_node("ScatterElements", ["scores", "places", "updates"], ["sums"], axis=2, reduction="add"),
        make_node("NonMaxSuppression", ["boxes", "scores", "most", "overlap"], ["picks"]),
    ]
    constants = {"most": np.array([300]), "overlap": np.float32([0.5])}
    return lower_whole(make_model(nodes, feed, ["best", "sums", "picks"], constants), feed)


def training_step(batch, precision):
    """The gradients of two convolutions and a dense layer."""
    shapes = {"x": (batch, 30, 30, 64), "a": (3, 3, 64, 128), "b": (1, 1, 128, 64), "c": (64, 256)}
    with recording(), building():
        x, a, b, c = (Tensor.make(Input(name, shape, FLOAT32)) for name, shape in shapes.items())
        hidden = Tensor.make(Conv((1, 1), (1, 1)), Tensor.make(Conv((1, 1), (1, 1)), x, a).maximum(0), b).maximum(0)
        y = hidden.reshape((batch * 28 * 28, 64)) @ c
        graph = Graph({"loss": (y * y).sum()})
        if precision != "fp32":
            graph = mixed(graph, ["x"], precision, is_declared=False, rounds_cotangents=True)
        found = gradients(graph.outputs["loss"], [graph.inputs[name] for name in "abc"])
    return Graph(dict(zip("abc", found, strict=True)))


SMALL_MODELS = {
    "int4-token": partial(decoder_call, PACKED, decoders.INT4_GPU, False),
    "int4-prompt": partial(decoder_call, PACKED, decoders.INT4_GPU, True),
    "fp16-token": partial(decoder_call, HALVES, decoders.FLOAT16, False),
    "fp16-prompt": partial(decoder_call, HALVES, decoders.FLOAT16, True),
    "int8-conv": quantised_convolutions,
    "detections": detections,
}
