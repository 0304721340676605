"""The model and the inputs that every contestant gets."""

from __future__ import annotations

import difflib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import onnx

from onnxcl.converters import cached_export, needs_conversion
from onnxcl.errors import InputError, ModelError
from onnxcl.graph.dtypes import Data
from onnxcl.inference.feeds import Port, random_feed
from onnxcl.models import NETWORKS, load_network
from onnxcl.models.bert import BERT, bert_feed
from onnxcl.operators.model import read_proto
from onnxcl.runtime.cache import cache_directory


@dataclass(frozen=True)
class Workload:
    model: onnx.ModelProto
    feed: Mapping[str, Data]


def check_source(source: str) -> None:
    if source not in NETWORKS and not Path(source).exists():
        guess = "".join(f" Did you mean {name!r}?" for name in difflib.get_close_matches(source, NETWORKS, 1))
        raise ModelError(f"{source!r} is neither a file nor a built-in network ({', '.join(NETWORKS)}).{guess}")


def load_model(source: str) -> onnx.ModelProto:
    """A built-in network by its name, an ONNX file, or the export of a Keras file."""
    if source in NETWORKS:
        return load_network(source)
    return read_proto(cached_export(source, cache_directory() / "exports") if needs_conversion(source) else source)


def make_workload(source: str, model: onnx.ModelProto, batch: int | None) -> Workload:
    """Seeded inputs, with `batch` on each first axis that is open. None takes the model's own size, or else 1."""
    if source == BERT:
        return Workload(model, bert_feed(batch or 1))
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in weights]
    feed = random_feed(inputs)
    if batch is None:
        return Workload(model, feed)
    first_sizes = {port.name: port.shape[0] for port in map(Port, inputs) if port.shape}
    shapes = {name: (batch, *feed[name].shape[1:]) for name, size in first_sizes.items() if not isinstance(size, int)}
    if not shapes and batch not in first_sizes.values():
        raise InputError(f"The model's batch size is fixed, and is not {batch}. Leave --batch out.")
    return Workload(model, random_feed(inputs, shapes))
