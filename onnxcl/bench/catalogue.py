"""The cases that have names, and the names for several at once."""

import difflib
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias

import onnx

from onnxcl.bench.operators import OPERATOR_CASES, PREFIX, operator_groups
from onnxcl.errors import InputError, ModelError
from onnxcl.graph.dtypes import Data
from onnxcl.inference.exports import cached_export
from onnxcl.models import NETWORKS, demo, load_network, published, sequences
from onnxcl.models.bert import BERT, bert_feed
from onnxcl.models.core_operators import CORE_OPERATORS
from onnxcl.models.decoders import DECODERS
from onnxcl.models.quantised import quantised_network
from onnxcl.models.recipes import RECIPES
from onnxcl.models.untrained import TRAINABLE
from onnxcl.models.wide.networks import WIDE
from onnxcl.training.optimizers import SGD, Adam, AdamW

Job: TypeAlias = Literal["inference", "training", "bandwidth", "text"]
FIXED_COST = "one-node"


class BuiltIn(NamedTuple):
    load: Callable[[], onnx.ModelProto]
    feed: Callable[[int], Mapping[str, Data]] | None = None  # for a batch size; None for random inputs
    tolerance: float = 0.0  # where the model itself magnifies rounding beyond the usual one


class TrainingCase(NamedTuple):
    optimizer: SGD | Adam
    batch: int
    scales_rate: bool = False  # with the batch size, so that a step moves the loss about as far at any

    def optimizer_for(self, batch: int) -> SGD | Adam:
        rate = self.optimizer.learning_rate
        assert isinstance(rate, float)
        return replace(self.optimizer, learning_rate=rate * batch / self.batch if self.scales_rate else rate)


class TextCase(NamedTuple):
    kind: str  # what is timed: a "token" after `length` others, or a "prompt" of that length
    length: int
    model: str  # a seeded decoder, a file or a folder

    def __str__(self) -> str:
        return f"{self.kind}-{self.length}:{self.model}"


def text_case(source: str) -> TextCase | None:
    match = re.fullmatch(r"(token|prompt)-([1-9][0-9]{0,6}):(.+)", source)
    return TextCase(match[1], int(match[2]), match[3]) if match else None


def _fashion() -> onnx.ModelProto:
    return onnx.load(cached_export(demo.MODEL_PATH))


def _fashion_feed(batch: int) -> dict[str, Data]:
    images, _ = demo.load_images()
    return {"image": images.take(range(batch), axis=0, mode="wrap")}


BUILT_INS = {
    **{name: BuiltIn(partial(load_network, name), bert_feed if name == BERT else None) for name in NETWORKS},
    **{f"minilm-{n}": BuiltIn(published.minilm, partial(published.minilm_feed, tokens=n)) for n in (16, 128)},
    "minilm-int8-128": BuiltIn(
        partial(published.minilm, "model_quantized"), partial(published.minilm_feed, tokens=128)
    ),
    "resnet50-int8": BuiltIn(partial(quantised_network, "resnet50")),
    "decoder-step": BuiltIn(sequences.decoder_step, sequences.decoder_feed),
    "lstm": BuiltIn(sequences.lstm),
    # OpenVINO's waveform differs from onnxruntime's by 2e-4.
    "piper": BuiltIn(published.piper, published.piper_feed, tolerance=1e-3),
    **{name: BuiltIn(network.load, network.feed) for name, network in WIDE.items()},
    "fashion": BuiltIn(_fashion, _fashion_feed),
    FIXED_COST: BuiltIn(sequences.one_node),
}
# They measure something else than the others.
NOT_IN_MEANS = {"minilm-int8-128", "resnet50-int8", FIXED_COST, *OPERATOR_CASES}
_RECIPES = {f"train:{x.network}": TrainingCase(x.optimizer, x.batch) for x in RECIPES.values()}
# At these rates the first losses fall steadily, so that they can be compared.
_FULL_SIZE = {
    "train:resnet50": TrainingCase(SGD(0.025, momentum=0.9), 64, scales_rate=True),
    "train:mobilenetv2": TrainingCase(SGD(0.01, momentum=0.9), 64, scales_rate=True),
    f"train:{BERT}": TrainingCase(AdamW(2e-6, weight_decay=0.01), 32),
}
TRAINING_CASES = _RECIPES | _FULL_SIZE
_OPERATORS = [f"op:{name}" for name in CORE_OPERATORS]
_OWN_BATCH = (None,)
# Each member has its batch sizes.
GROUPS: dict[str, dict[str, Sequence[int | None]]] = {
    "train:all": dict.fromkeys(_RECIPES, _OWN_BATCH),
    "train:real": dict.fromkeys(_FULL_SIZE, _OWN_BATCH),
    "op:all": dict.fromkeys(_OPERATORS, _OWN_BATCH),
    "suite:cpu": {
        **dict.fromkeys(("resnet50", "mobilenetv2", "efficientnetb0", "convnexttiny", *TRAINABLE), (1, 16)),
        **dict.fromkeys(
            ("minilm-16", "minilm-128", "decoder-step", "lstm", "piper", "minilm-int8-128", FIXED_COST), _OWN_BATCH
        ),
        **dict.fromkeys(_RECIPES, _OWN_BATCH),
    },
    "suite:gpu": {
        **dict.fromkeys(("resnet50", "vgg16", "mobilenetv2"), (1, 64)),
        "bert-base": (1, 32),
        **dict.fromkeys(_RECIPES, _OWN_BATCH),
    },
    "suite:wide": dict.fromkeys(WIDE, (1,)),
    "suite:wide-gpu": {name: (1, network.gpu_batch) for name, network in WIDE.items()},
    "suite:text-cpu": {
        **{f"{timed}:smollm2-135m-int4": _OWN_BATCH for timed in ("token-128", "token-2048", "prompt-128")},
        **dict.fromkeys(("minilm-int8-128", "resnet50-int8", "decoder-step"), _OWN_BATCH),
    },
    "suite:text-gpu": {
        f"token-128:{name}": _OWN_BATCH for name in ("qwen2.5-0.5b-fp16", "llama3.2-1b-fp16", "llama3-8b-int4")
    },
    **{name: dict.fromkeys((FIXED_COST, *cases), _OWN_BATCH) for name, cases in operator_groups().items()},
}
NAMES = (*BUILT_INS, *TRAINING_CASES, *_OPERATORS, *GROUPS, *OPERATOR_CASES)


def check_source(source: str) -> None:
    if text := text_case(source):
        if text.model not in DECODERS and not Path(text.model).exists():
            known, guess = ", ".join(DECODERS), did_you_mean(text.model, DECODERS)
            raise ModelError(f"{text.model!r} is neither a file, a folder nor a built-in decoder ({known}).{guess}")
    elif source not in NAMES and not Path(source).exists():
        if (name := source.rpartition(":")[2]) in DECODERS:
            raise ModelError(f"Say what to time of a decoder, as in 'token-128:{name}' or 'prompt-128:{name}'.")
        if source.startswith(PREFIX):
            guess = did_you_mean(source, NAMES)
            raise ModelError(f"{source!r} is no case of suite:operators. Name one as in '{PREFIX}Conv'.{guess}")
        known = ", ".join(name for name in NAMES if name not in _OPERATORS and not name.startswith(PREFIX))
        raise ModelError(f"{source!r} is neither a file nor a built-in case ({known}).{did_you_mean(source, NAMES)}")


def path_of(source: str) -> str | None:
    """The file or folder that a case names, unless it is built in."""
    if text := text_case(source):
        return None if text.model in DECODERS else text.model
    return None if source in NAMES else source


def did_you_mean(word: str, known: Collection[str], cutoff: float = 0.6) -> str:
    """A sentence to add to a message, or nothing if no known word is close."""
    close = difflib.get_close_matches(word, known, 1, cutoff)
    return f" Did you mean {close[0]!r}?" if close else ""


def job_of(source: str) -> Job:
    if source in TRAINING_CASES:
        return "training"
    if text_case(source):
        return "text"
    return "bandwidth" if source in _OPERATORS else "inference"


def check_inference(sources: Sequence[str], measurer: str) -> None:
    for source, _ in members(sources, ()):
        if job_of(source) != "inference":
            raise InputError(f"{measurer} measures inference, so not {source!r}. Name a network or a file.")


def members(sources: Sequence[str], batches: Sequence[int | None]) -> list[tuple[str, Sequence[int | None]]]:
    """Each model once, with its batch sizes. Those that were asked for replace a group's own."""
    pairs = dict.fromkeys(pair for source in sources for pair in GROUPS.get(source, {source: _OWN_BATCH}).items())
    return [(source, batches if any(batches) else own) for source, own in pairs]
