"""The cases that have names, and the names for several at once."""

from __future__ import annotations

import difflib
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, TypeAlias

from onnxcl.errors import ModelError
from onnxcl.models import NETWORKS
from onnxcl.models.core_operators import CORE_OPERATORS
from onnxcl.models.untrained import TRAINABLE

Job: TypeAlias = Literal["inference", "training", "bandwidth"]

_STEPS = [f"train:{name}" for name in TRAINABLE]
_OPERATORS = [f"op:{name}" for name in CORE_OPERATORS]
_OWN = (None,)
# Each member has its batch sizes.
GROUPS: dict[str, dict[str, Sequence[int | None]]] = {
    "train:all": dict.fromkeys(_STEPS, _OWN),
    "op:all": dict.fromkeys(_OPERATORS, _OWN),
    "suite:gpu": {
        **dict.fromkeys(("resnet50", "vgg16", "mobilenetv2"), (1, 64)),
        "bert-base": (1, 32),
        **dict.fromkeys(_STEPS, _OWN),
    },
}
NAMES = (*NETWORKS, *_STEPS, *_OPERATORS, *GROUPS)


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
