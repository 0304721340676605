"""The benchmark networks: ONNX graphs that are stored without weights, and seeded when they load.

In a stored graph every learnt weight is an input, and the metadata holds a `Recipe` for each.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from onnxcl.errors import ModelError
from onnxcl.graph.dtypes import Data
from onnxcl.models.bert import BERT, bert
from onnxcl.models.seeding import Recipe, add_weight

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
    return load_seeded(GRAPHS / f"{name}.onnx", RECIPES_KEY, lambda fields: Recipe(**fields).draw, seed)


def load_seeded(path: Path, key: str, sampler: Callable[[Any], Callable[..., Data]], seed: int) -> onnx.ModelProto:
    """A stored graph with its weights drawn. `sampler` makes a `draw` of a weight's entry in the metadata `key`."""
    model, rng = onnx.load(path), np.random.default_rng(seed)
    entries = json.loads(next(entry.value for entry in model.metadata_props if entry.key == key))
    for weight in model.graph.input[1:]:
        shape = [dimension.dim_value for dimension in weight.type.tensor_type.shape.dim]
        draw = sampler(entries[weight.name])
        add_weight(model.graph, weight.name, draw(rng, shape))
    del model.graph.input[1:]
    del model.metadata_props[:]
    return model
