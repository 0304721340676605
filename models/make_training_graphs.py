"""Rebuilds the training graphs from Keras: `python -m onnxcl.models.make_training_graphs`.

An export for inference folds each batch norm into its convolution. These keep them, so that they can be trained where
TensorFlow is not installed.
"""

import json
import math
from collections.abc import Iterator
from typing import Any

import keras
import onnx
from onnx import helper

from onnxcl.models.untrained import FROM_KERAS, STARTS_KEY, Initializer, graph_path, keras_model


def make_graph(model: Any) -> onnx.ModelProto:
    """Every weight is an input, in the order of `model.weights`."""
    nodes = [helper.make_node("Transpose", ["image"], ["planes"], "planes", perm=[0, 3, 1, 2])]
    inputs = [helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, ["batch", *model.input_shape[1:]])]
    initializers = {}
    for layer in model.layers[1:]:
        if isinstance(layer, keras.layers.ZeroPadding2D):
            continue  # its reader pads
        sources = [_unpadded(x)[0]._keras_history.operation.name for x in keras.tree.flatten(layer.input)]
        weights = {f"{layer.name}/{weight.name}": weight for weight in layer.weights}
        nodes += _nodes(layer, [*("planes" if name == "image" else name for name in sources), *weights])
        for name, weight in weights.items():
            shape = tuple(map(int, weight.shape))
            initializers[name] = _initializer(layer, weight.name, math.prod(shape[:-1]), shape[-1])
            if len(shape) == 4:
                height, width, channels, filters = shape
                is_depthwise = isinstance(layer, keras.layers.DepthwiseConv2D)
                shape = (channels, filters, height, width) if is_depthwise else (filters, channels, height, width)
            inputs.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape))
    logits = helper.make_tensor_value_info("logits", onnx.TensorProto.FLOAT, ["batch", model.output_shape[-1]])
    graph = helper.make_graph(nodes, model.name, inputs, [logits])
    result = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)
    helper.set_model_props(result, {STARTS_KEY: json.dumps(initializers)})
    onnx.checker.check_model(result, full_check=True)
    return result


def _unpadded(x: Any) -> tuple[Any, list[int]]:
    """What a ZeroPadding2D made `x` of, and its pads in ONNX's order; or else `x` and none."""
    layer = x._keras_history.operation
    if not isinstance(layer, keras.layers.ZeroPadding2D):
        return x, []
    (top, bottom), (left, right) = layer.padding
    return layer.input, [top, left, bottom, right]


def _pads(conv: Any) -> list[int]:
    if conv.padding == "valid":
        return _unpadded(conv.input)[1]
    pads = []
    for size, taps, stride in zip(conv.input.shape[1:3], conv.kernel_size, conv.strides, strict=True):
        pads.append(max((math.ceil(size / stride) - 1) * stride + taps - size, 0))
    return [*(n // 2 for n in pads), *(n - n // 2 for n in pads)]


def _nodes(layer: Any, inputs: list[str]) -> Iterator[onnx.NodeProto]:
    def node(operator: str, **attributes: Any) -> onnx.NodeProto:
        return helper.make_node(operator, inputs, [layer.name], layer.name, **attributes)

    match type(layer).__name__:
        case "Conv2D":
            yield node("Conv", strides=layer.strides, pads=_pads(layer))
        case "DepthwiseConv2D":
            yield node("Conv", strides=layer.strides, pads=_pads(layer), group=layer.input.shape[-1])
        case "ReLU" if layer.max_value is not None:
            bounds = {f"{layer.name}_min": 0.0, f"{layer.name}_max": float(layer.max_value)}
            yield from (helper.make_node("Constant", [], [name], value_float=x) for name, x in bounds.items())
            yield helper.make_node("Clip", [*inputs, *bounds], [layer.name], layer.name)
        case "BatchNormalization":
            yield node("BatchNormalization", epsilon=layer.epsilon, momentum=layer.momentum)
        case "MaxPooling2D":
            # After a ReLU, ONNX's padding with minus infinity gives the same as zeros do.
            pads = _unpadded(layer.input)[1] or None
            yield node("MaxPool", kernel_shape=layer.pool_size, strides=layer.strides, pads=pads)
        case "GlobalAveragePooling2D":
            yield helper.make_node("GlobalAveragePool", inputs, [f"{layer.name}_means"], f"{layer.name}_means")
            yield helper.make_node("Flatten", [f"{layer.name}_means"], [layer.name], layer.name)
        case kind:
            yield node({"ReLU": "Relu", "Add": "Add", "Flatten": "Flatten", "Dense": "Gemm"}[kind])


def _initializer(layer: Any, weight: str, fan_in: int, fan_out: int) -> Initializer:
    is_depthwise = isinstance(layer, keras.layers.DepthwiseConv2D)
    initializer = getattr(layer, "depthwise_initializer" if is_depthwise else f"{weight}_initializer")
    match type(initializer).__name__:
        case "Constant":
            return Initializer("constant", initializer.value)
        case "HeNormal":
            return Initializer("truncated normal", math.sqrt(2 / fan_in))
        case "GlorotUniform":
            return Initializer("uniform", math.sqrt(2 / (fan_in + fan_out)))
        case kind:
            return Initializer("constant", {"Zeros": 0, "Ones": 1}[kind])


if __name__ == "__main__":
    for network in FROM_KERAS:
        onnx.save(make_graph(keras_model(network)), graph_path(network))
