"""The model and the inputs that every contestant gets."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx

from onnxcl.bench.catalogue import BUILT_INS, TRAINING_CASES, Job, TextCase, job_of, text_case
from onnxcl.bench.operators import OPERATOR_CASES
from onnxcl.bench.text import Text, load_decoder, make_text, weight_bytes
from onnxcl.converters import needs_conversion
from onnxcl.engine.feeds import Port, random_feed
from onnxcl.errors import InputError
from onnxcl.graph.dtypes import Data
from onnxcl.importer.model import read_proto
from onnxcl.importer.protos import required_inputs
from onnxcl.inference.exports import cached_export
from onnxcl.models.bert import BERT, bert_feed
from onnxcl.models.core_operators import BATCH, moved_bytes, operator_feed, operator_graph
from onnxcl.models.untrained import untrained_network
from onnxcl.tools.check.tolerance import choose_tolerance
from onnxcl.training.optimizers import SGD, Adam

# Relative to the largest loss. Each step magnifies the rounding of the last: VGG16's third differs by 3e-4 in fp32.
LOSS_TOLERANCES = {"fp32": 5e-3, "tf32": 2e-2, "fp16": 2e-2, "bf16": 5e-2}
# accuracy_level 4 rounds activations to 8 bits, which moves SmolLM2's logits by 3.3e-2, and two runtimes' differently.
_ROUNDED_ACTIVATIONS = 7e-2


@dataclass(frozen=True)
class Workload:
    model: onnx.ModelProto
    feed: Mapping[str, Data]  # in the order of the model's inputs; in training, then the labels
    name: str = ""  # without its "train:" or "op:"
    job: Job = "inference"
    batch: int | None = None
    optimizer: SGD | Adam | None = None
    moved_bytes: int = 0  # an operator's inputs and outputs, each counted once; or the weights that a token reads
    text: Text | None = None

    @property
    def training_batch(self) -> tuple[dict[str, Data], Data]:
        """The `x` and `y` of a step."""
        return {name: x for name, x in self.feed.items() if name != "labels"}, self.feed["labels"]


def load_model(source: str) -> onnx.ModelProto:
    """A built-in model by its name, an ONNX file, or the export of a Keras file."""
    if text := text_case(source):
        return load_decoder(text.model)
    if job_of(source) == "training":
        return untrained_network(source.removeprefix("train:"))
    if job_of(source) == "bandwidth":
        return operator_graph(source.removeprefix("op:"))
    if source in OPERATOR_CASES:
        return OPERATOR_CASES[source].model()
    if source in BUILT_INS:
        return BUILT_INS[source].load()
    return read_proto(cached_export(source) if needs_conversion(source) else source)


def make_workload(source: str, model: onnx.ModelProto, batch: int | None) -> Workload:
    """Seeded inputs, with `batch` on each first axis that is open. None takes the model's own size, or else 1."""
    if text := text_case(source):
        return _text(text, model, batch)
    if job_of(source) == "training":
        return _training_step(source, model, batch)
    if job_of(source) == "bandwidth":
        return _operator(source.removeprefix("op:"), model, batch)
    if source in OPERATOR_CASES:
        if batch is not None:
            raise InputError("An operator's cases have their own sizes. Leave --batch out.")
        return Workload(model, OPERATOR_CASES[source].feed(), source)
    make = BUILT_INS[source].feed if source in BUILT_INS else None
    feed = make(batch or 1) if make else _random_feed(model, batch)
    return Workload(model, feed, source, batch=batch or next((len(x) for x in feed.values() if x.shape), None))


def tolerance_for(workload: Workload, precision: str) -> float:
    if workload.job == "training":
        return LOSS_TOLERANCES[precision]
    case = BUILT_INS.get(workload.name) or OPERATOR_CASES.get(workload.name)
    own = case.tolerance if case else 0
    if any(a.name == "accuracy_level" and a.i == 4 for node in workload.model.graph.node for a in node.attribute):
        own = _ROUNDED_ACTIVATIONS
    return max(own, choose_tolerance(workload.model, precision).value)


def _training_step(source: str, model: onnx.ModelProto, batch: int | None) -> Workload:
    case, name = TRAINING_CASES[source], source.removeprefix("train:")
    batch, classes = batch or case.batch, model.graph.output[0].type.tensor_type.shape.dim[-1].dim_value
    inputs = bert_feed(batch) if name == BERT else _random_feed(model, batch)
    labels = np.random.default_rng(0).integers(classes, size=batch, dtype=np.int32)
    return Workload(model, {**inputs, "labels": labels}, name, "training", batch, case.optimizer_for(batch))


def _operator(name: str, model: onnx.ModelProto, batch: int | None) -> Workload:
    feed = operator_feed(name, batch or BATCH)
    return Workload(model, feed, name, "bandwidth", batch or BATCH, moved_bytes=moved_bytes(name, feed))


def _text(case: TextCase, model: onnx.ModelProto, batch: int | None) -> Workload:
    if batch not in (None, 1):
        raise InputError("A language model is timed on one text. Leave --batch out.")
    text = make_text(case.model, model, case.length, case.kind == "token")
    moved = weight_bytes(model.graph) if text.forced else 0
    return Workload(model, text.timed_feed(), str(case), "text", 1, moved_bytes=moved, text=text)


def _random_feed(model: onnx.ModelProto, batch: int | None) -> Mapping[str, Data]:
    inputs = required_inputs(model)
    feed = random_feed(inputs)
    if batch is None:
        return feed
    first_sizes = {port.name: port.shape[0] for port in map(Port, inputs) if port.shape}
    shapes = {name: (batch, *feed[name].shape[1:]) for name, size in first_sizes.items() if not isinstance(size, int)}
    if not shapes and batch not in first_sizes.values():
        raise InputError(f"The model's batch size is fixed, and is not {batch}. Leave --batch out.")
    return random_feed(inputs, shapes)
