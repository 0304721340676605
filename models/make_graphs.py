"""Rebuilds `graphs/` from Keras: `python -m onnxcl.models.make_graphs [NAME…]`."""

import json
import sys
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from onnxcl.converters import convert
from onnxcl.importer.editing import attribute, remove
from onnxcl.models import keras_network
from onnxcl.models.networks import GRAPHS, KERAS_NETWORKS, RECIPES_KEY
from onnxcl.models.seeding import Recipe

_SCALE = Recipe(mean=1, deviation=0.15)
_BIAS = Recipe(mean=0, deviation=0.2)
# A deep stack of centred activations is chaotic: it would amplify rounding errors until correct runtimes disagree.
_BIAS_BEFORE_ACTIVATION = Recipe(mean=0.5, deviation=0.3)


def make_graph(name: str) -> onnx.ModelProto:
    model = convert(keras_network(name))
    _rename(model.graph, {model.graph.output[0].name: "logits"})
    shapes = _strip_weights(model.graph)
    recipes = _calibrate(model, shapes)
    for weight, shape in shapes.items():
        model.graph.input.append(helper.make_tensor_value_info(weight, onnx.TensorProto.FLOAT, shape))
    helper.set_model_props(model, {RECIPES_KEY: json.dumps({key: asdict(value) for key, value in recipes.items()})})
    onnx.checker.check_model(model, full_check=True)
    return model


def _rename(graph: onnx.GraphProto, names: dict[str, str]) -> None:
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
    for value in graph.output:
        value.name = names.get(value.name, value.name)


def _strip_weights(graph: onnx.GraphProto) -> dict[str, list[int]]:
    """Remove the learnt weights, give them short names in order of use, and return their shapes."""
    # Every learnt weight was drawn at random, whereas a structural float is one repeated value.
    learnt = {
        tensor.name: list(tensor.dims)
        for tensor in graph.initializer
        if tensor.data_type == onnx.TensorProto.FLOAT and tensor.dims and np.ptp(numpy_helper.to_array(tensor)) > 0
    }
    remove(graph.initializer, lambda tensor: tensor.name in learnt)
    del graph.value_info[:]
    used = dict.fromkeys(name for node in graph.node for name in node.input if name in learnt)
    names = {name: f"weight_{index}" for index, name in enumerate(used)}
    _rename(graph, names)
    return {short: learnt[name] for name, short in names.items()}


def _calibrate(model: onnx.ModelProto, shapes: dict[str, list[int]]) -> dict[str, Recipe]:
    """Run the graph node by node, scaling each kernel so that its output has a mean square of one."""
    rng = np.random.default_rng(0)
    image = model.graph.input[0]
    sizes = [dimension.dim_value or 2 for dimension in image.type.tensor_type.shape.dim]
    values = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    values[image.name] = rng.standard_normal(sizes, dtype=np.float32)
    activated = {node.input[0] for node in model.graph.node if node.op_type in ("Relu", "Clip", "Sigmoid")}
    recipes: dict[str, Recipe] = {}
    for node in model.graph.node:
        for position, name in enumerate(node.input):
            if name not in shapes:
                continue
            recipe = _uncalibrated(node, position, node.output[0] in activated)
            values[name] = recipe.draw(rng, shapes[name])
            if recipe.output_axis is not None:
                no_bias = {bias: np.zeros(shapes[bias], np.float32) for bias in node.input[2:]}
                (product,) = _run(model, node, values | no_bias)
                recipe = replace(recipe, deviation=float(f"{np.mean(np.square(product)) ** -0.5:.3g}"))
                values[name] *= recipe.deviation
            recipes[name] = recipe
        values.update(zip(node.output, _run(model, node, values), strict=True))
    return recipes


def _uncalibrated(node: onnx.NodeProto, position: int, activated: bool) -> Recipe:
    match node.op_type, position:
        case "Conv", 1:
            return Recipe(0, 1, output_axis=0)
        case "MatMul" | "Gemm", 1:
            return Recipe(0, 1, output_axis=0 if attribute(node, "transB") else 1)
        case ("Conv" | "Gemm" | "LayerNormalization", 2) | ("Add" | "Sub", _):
            return _BIAS_BEFORE_ACTIVATION if activated else _BIAS
        case ("LayerNormalization", 1) | ("Mul", _):
            return _SCALE
    raise ValueError(f"No recipe for input {position} of {node.op_type} '{node.name}'.")


def _run(model: onnx.ModelProto, node: onnx.NodeProto, values: dict[str, NDArray[Any]]) -> list[NDArray[Any]]:
    feed = {name: values[name] for name in node.input if name}
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)
        for name, value in feed.items()
    ]
    graph = helper.make_graph([node], "step", inputs, [helper.make_empty_tensor_value_info(n) for n in node.output])
    step = helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)
    return list(onnxruntime.InferenceSession(step.SerializeToString()).run(None, feed))


def main(names: list[str]) -> None:
    for name in names or KERAS_NETWORKS:
        model = make_graph(name)
        onnx.save(model, GRAPHS / f"{name}.onnx")
        print(f"{name}: {len(model.graph.node)} nodes, {model.ByteSize() / 1000:.0f} kB")


if __name__ == "__main__":
    main(sys.argv[1:])
