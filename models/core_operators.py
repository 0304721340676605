"""TensorFlow's ten core operators on image-like tensors, as the graphs that the converter makes of them.

`python -m onnxcl.models.core_operators` rebuilds the graphs. Loading them needs no TensorFlow.
"""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx

from onnxcl.graph.dtypes import Data
from onnxcl.models.networks import GRAPHS, check_name

BATCH = 64  # at which the largest tensor of each case takes about 256 MB
MARGINS = [[2, 2], [2, 2]]
_PERIOD = 65_521  # a prime, so that no row, image or channel repeats another


class CoreOperator(NamedTuple):
    shapes: dict[str, tuple[int, ...]]  # of the inputs, at batch 1
    apply: Callable[..., Any]  # from `tf.raw_ops` and the inputs to the outputs


CORE_OPERATORS = {
    "BiasAdd": CoreOperator(
        {"x": (1, 128, 128, 64), "bias": (64,)}, lambda ops, x, bias: [ops.BiasAdd(value=x, bias=bias)]
    ),
    "BiasAddGrad": CoreOperator({"x": (1, 128, 128, 64)}, lambda ops, x: [ops.BiasAddGrad(out_backprop=x)]),
    "BatchToSpace": CoreOperator(
        {"x": (4, 66, 66, 64)}, lambda ops, x: [ops.BatchToSpace(input=x, crops=MARGINS, block_size=2)]
    ),
    "SpaceToBatch": CoreOperator(
        {"x": (1, 128, 128, 64)}, lambda ops, x: [ops.SpaceToBatch(input=x, paddings=MARGINS, block_size=2)]
    ),
    "Concat": CoreOperator(
        {"x": (1, 64, 64, 192), "y": (1, 64, 64, 64)}, lambda ops, x, y: [ops.Concat(concat_dim=3, values=[x, y])]
    ),
    "DepthToSpace": CoreOperator({"x": (1, 64, 64, 256)}, lambda ops, x: [ops.DepthToSpace(input=x, block_size=2)]),
    "DynamicStitch": CoreOperator(
        {"x_indices": (128,), "y_indices": (128,), "x": (128, 8, 8, 64), "y": (128, 8, 8, 64)},
        lambda ops, x_indices, y_indices, x, y: [ops.DynamicStitch(indices=[x_indices, y_indices], data=[x, y])],
    ),
    "ResizeBilinear": CoreOperator(
        {"x": (1, 64, 64, 64)}, lambda ops, x: [ops.ResizeBilinear(images=x, size=[128, 128], half_pixel_centers=True)]
    ),
    "SplitV": CoreOperator(
        {"x": (1, 64, 64, 256)}, lambda ops, x: ops.SplitV(value=x, size_splits=[64, -1, 32], axis=3, num_split=3)
    ),
    "Tile": CoreOperator({"x": (1, 64, 64, 64)}, lambda ops, x: [ops.Tile(input=x, multiples=[1, 2, 2, 1])]),
}
_GROWTH = {"BatchToSpace": (128 / 132) ** 2, "SpaceToBatch": (132 / 128) ** 2, "ResizeBilinear": 4, "Tile": 4}


def graph_path(name: str) -> Path:
    check_name(name, tuple(CORE_OPERATORS))
    return GRAPHS / f"operator-{name}.onnx"


def operator_graph(name: str) -> onnx.ModelProto:
    return onnx.load(graph_path(name))


def operator_feed(name: str, batch: int = BATCH) -> dict[str, Data]:
    """Eighths from -1 to 1, whose sums are exact in any order. They repeat, since drawing them all would take long."""
    rng = np.random.default_rng(0)
    feed: dict[str, Data] = {}
    for key, (first, *rest) in CORE_OPERATORS[name].shapes.items():
        shape = (first if key == "bias" else first * batch, *rest)
        values = rng.integers(-8, 9, _PERIOD).astype(np.float32) / 8
        feed[key] = np.tile(values, math.prod(shape) // _PERIOD + 1)[: math.prod(shape)].reshape(shape)
    if "x_indices" in feed:
        feed["x_indices"], feed["y_indices"] = rng.permutation(2 * len(feed["x"])).astype(np.int32).reshape(2, -1)
    return feed


def moved_bytes(name: str, feed: Mapping[str, Data]) -> int:
    """Of the inputs and the outputs, each counted once."""
    data = sum(x.nbytes for key, x in feed.items() if key in ("x", "y"))
    written = 4 * feed["x"].shape[-1] if name == "BiasAddGrad" else round(data * _GROWTH.get(name, 1))
    return sum(x.nbytes for x in feed.values()) + written


def make_graph(name: str) -> onnx.ModelProto:
    import tensorflow as tf

    from onnxcl.converters import convert

    example = operator_feed(name, 1)
    signature = [
        tf.TensorSpec(x.shape if key == "bias" else (None, *x.shape[1:]), x.dtype, key) for key, x in example.items()
    ]
    function = tf.function(lambda *inputs: CORE_OPERATORS[name].apply(tf.raw_ops, *inputs))
    return convert(function, input_signature=signature, example=example)


if __name__ == "__main__":
    for operator in CORE_OPERATORS:
        onnx.save(make_graph(operator), graph_path(operator))
