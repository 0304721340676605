"""The cases that have names, and the names for several at once."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias

import onnx

from onnxcl.errors import ModelError
from onnxcl.graph.dtypes import Data
from onnxcl.inference.exports import cached_export
from onnxcl.models import NETWORKS, demo, load_network, published, sequences
from onnxcl.models.bert import BERT, bert_feed
from onnxcl.models.core_operators import CORE_OPERATORS
from onnxcl.models.untrained import TRAINABLE

Job: TypeAlias = Literal["inference", "training", "bandwidth"]


class BuiltIn(NamedTuple):
    load: Callable[[], onnx.ModelProto]
    feed: Callable[[int], Mapping[str, Data]] | None = None  # for a batch size; None for random inputs
    tolerance: float = 0.0  # where the model itself magnifies rounding beyond the usual one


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
    "decoder-step": BuiltIn(sequences.decoder_step, sequences.decoder_feed),
    "lstm": BuiltIn(sequences.lstm),
    # OpenVINO's waveform differs from onnxruntime's by 2e-4.
    "piper": BuiltIn(published.piper, published.piper_feed, tolerance=1e-3),
    "fashion": BuiltIn(_fashion, _fashion_feed),
    "one-node": BuiltIn(sequences.one_node),
}
ASIDES = ("minilm-int8-128", "one-node")  # they measure something else than the others, and so are in no mean
_STEPS = [f"train:{name}" for name in TRAINABLE]
_OPERATORS = [f"op:{name}" for name in CORE_OPERATORS]
_OWN = (None,)
# Each member has its batch sizes.
GROUPS: dict[str, dict[str, Sequence[int | None]]] = {
    "train:all": dict.fromkeys(_STEPS, _OWN),
    "op:all": dict.fromkeys(_OPERATORS, _OWN),
    "suite:cpu": {
        **dict.fromkeys(("resnet50", "mobilenetv2", "efficientnetb0", "convnexttiny", *TRAINABLE), (1, 16)),
        **dict.fromkeys(("minilm-16", "minilm-128", "decoder-step", "lstm", "piper", *ASIDES, *_STEPS), _OWN),
    },
    "suite:gpu": {
        **dict.fromkeys(("resnet50", "vgg16", "mobilenetv2"), (1, 64)),
        "bert-base": (1, 32),
        **dict.fromkeys(_STEPS, _OWN),
    },
}
NAMES = (*BUILT_INS, *_STEPS, *_OPERATORS, *GROUPS)


def check_source(source: str) -> None:
    if source not in NAMES and not Path(source).exists():
        guess = "".join(f" Did you mean {name!r}?" for name in difflib.get_close_matches(source, NAMES, 1))
        known = ", ".join(name for name in NAMES if name not in _OPERATORS)
        raise ModelError(f"{source!r} is neither a file nor a built-in case ({known}).{guess}")


def job_of(source: str) -> Job:
    return "training" if source in _STEPS else "bandwidth" if source in _OPERATORS else "inference"


def members(sources: Sequence[str], batches: Sequence[int | None]) -> list[tuple[str, Sequence[int | None]]]:
    """Each model with its batch sizes. Those that were asked for replace a group's own."""
    pairs = [pair for source in sources for pair in GROUPS.get(source, {source: _OWN}).items()]
    return [(source, batches if any(batches) else own) for source, own in pairs]
