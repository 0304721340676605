"""The benchmark networks: ONNX graphs that are stored without weights, and seeded when they load.

In a stored graph every learnt weight is an input, and the metadata holds a `Recipe` for each.
"""

import json
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from onnxcl.errors import ModelError
from onnxcl.models.bert import BERT, bert
from onnxcl.models.seeding import Recipe

KERAS_NETWORKS = ("resnet50", "vgg16", "mobilenetv2", "efficientnetb0", "convnexttiny", "vgg16-32", "resnet18-32")
NETWORKS = (*KERAS_NETWORKS, BERT)
GRAPHS = Path(__file__).parent / "graphs"
RECIPES_KEY = "onnxcl.recipes"


def check_name(name: str, known: tuple[str, ...] = NETWORKS) -> None:
    if name not in known:
        raise ModelError(f"There is no network called '{name}'. Choose one of: {', '.join(known)}.")


def load_network(name: str, seed: int = 0) -> onnx.ModelProto:
    """BERT, or a network from "image" (batch, height, width, 3) to "logits" that suits standard-normal inputs."""
    check_name(name)
    if name == BERT:
        return bert(seed)
    model = onnx.load(GRAPHS / f"{name}.onnx")
    recipes = json.loads(next(entry.value for entry in model.metadata_props if entry.key == RECIPES_KEY))
    rng = np.random.default_rng(seed)
    for weight in model.graph.input[1:]:
        shape = [dimension.dim_value for dimension in weight.type.tensor_type.shape.dim]
        values = Recipe(**recipes[weight.name]).draw(rng, shape)
        # Filled in place, since appending a finished tensor would copy it again.
        tensor = model.graph.initializer.add(name=weight.name, dims=shape, data_type=onnx.TensorProto.FLOAT)
        tensor.raw_data = numpy_helper.tobytes_little_endian(values)
    del model.graph.input[1:]
    del model.metadata_props[:]
    return model
