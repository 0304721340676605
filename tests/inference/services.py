"""A small dense layer, and its answer from NumPy."""

import numpy as np
from onnx.helper import make_node

from tests.support import make_model


def rows(count, width=16):
    return np.random.default_rng(count).standard_normal((count, width), np.float32)


def weights(width=16, seed=0):
    return np.random.default_rng(seed).standard_normal((width, width), np.float32)


def dense(w):
    nodes = [make_node("MatMul", ["x", "w"], ["product"]), make_node("Relu", ["product"], ["y"])]
    return make_model(nodes, {"x": w}, constants={"w": w})


def answer(x, w):
    return [np.maximum(x @ w, 0)]
