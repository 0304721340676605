"""A classifier's best answers, and the names of its classes."""

from __future__ import annotations

import codecs
import json
import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from onnxcl.errors import InputError
from onnxcl.graph.dtypes import Data
from onnxcl.metadata import CLASSES


@dataclass(frozen=True)
class Answer:
    index: int
    label: str | None
    score: float  # as the model gives it: a logit or a probability


def find_scores(outputs: Mapping[str, Any]) -> Data | None:
    """The first output that holds a row of scores for each sample, as a matrix."""
    for x in outputs.values():
        if isinstance(x, np.ndarray) and x.dtype.kind not in "Ob" and x.ndim and x.size:
            rows, *rest = x.shape if x.ndim > 1 else (1, *x.shape)
            # Wide integers are chosen classes, whereas bytes are a quantised model's scores.
            if 1 < max(rest) == math.prod(rest) and (x.dtype.kind not in "iu" or x.itemsize == 1):
                return x.reshape(rows, -1).astype(np.float64)
    return None


def top_answers(scores: Data, count: int, labels: Sequence[str] | None = None) -> list[list[Answer]]:
    """The best `count` of each row."""
    best = np.argsort(-scores, axis=1, kind="stable")[:, :count]
    return [
        [Answer(int(n), labels[n] if labels else None, float(row[n])) for n in order]
        for row, order in zip(scores, best, strict=True)
    ]


def read_labels(path: Path, *counts: int) -> list[str]:
    """One label a line. Any other number than one of `counts`, if given, is refused: it would shift the answers."""
    try:
        text = _decode(path.read_bytes())
    except OSError as error:
        raise InputError(f"The labels '{path}' cannot be read: {error.strerror}. Check the path.") from error
    # Not splitlines, which also breaks at characters that a label may hold. Old editors end a file with Ctrl-Z.
    text = text.replace("\ufeff", "").replace("\0", "").rstrip("\x1a").rstrip()
    lines = [" ".join(line.split()) for line in re.split(r"\r*\n|\r", text)]
    filled = [line for line in lines if line]
    # A blank line within the list may stand for a class that has no name.
    for labels in (filled, lines if lines[0] else []):
        if len(labels) in counts or not counts:
            return labels
    raise InputError(
        f"'{path}' has {len(filled)} labels, but the model has {counts[0]} classes. "
        "Give a text file with one label a line, in the model's order, and no heading."
    )


def stored_labels(metadata: Mapping[str, str], classes: int | None) -> list[str] | None:
    """The names that training left in a model. It may have had more outputs than its data had classes."""
    try:
        names = json.loads(metadata[CLASSES])
    except (KeyError, ValueError, RecursionError):
        return None
    if not isinstance(names, list) or len(names) > (classes or len(names)):
        return None
    return list(map(str, names))


def name_outputs(labels: Path | None, metadata: Mapping[str, str], classes: int) -> list[str] | None:
    """Where the model knows its classes, a file of labels cannot move one to another output."""
    stored = stored_labels(metadata, classes) or []
    if labels is None:
        return [*stored, *[""] * (classes - len(stored))] if stored else None
    given = read_labels(labels, classes)
    found = find_names(stored, given)
    if found and all(stored[n : n + 1] == [name] for name, n in found.items()):  # perhaps some are renamed
        return given
    places = match_labels(list(filter(None, stored)), given, "the model")
    if not places:
        return given
    return [given[places[name]] if name else "" for name in stored] + [""] * (classes - len(stored))


def find_names(names: Sequence[str], labels: Sequence[str]) -> dict[str, int]:
    """The place of each name that is one of the labels, and only one. Case and separators count only in a tie."""
    places: dict[str, int] = {}
    for spelling in (str, _plain):
        taken, mine, theirs = set(places.values()), defaultdict(list), defaultdict(list)
        for name in filter(None, set(names) - places.keys()):
            mine[spelling(name)].append(name)
        for n, label in enumerate(labels):
            if n not in taken:
                theirs[spelling(label)].append(n)
        places |= {same[0]: theirs[key][0] for key, same in mine.items() if len(same) == len(theirs[key]) == 1}
    return places


def match_labels(names: Sequence[str], labels: Sequence[str], owner: str) -> dict[str, int] | None:
    """The place of each class among the labels, or None if these are all new names, which can only go by order."""
    places = find_names(names, labels)
    missing = [name for name in names if name not in places]
    if not missing or list(names) == list(labels):
        return places | {name: labels.index(name) for name in missing}
    if not places and sorted(int(name) if name.isdecimal() else -1 for name in names) == list(range(len(labels))):
        return {name: int(name) for name in names}
    if places or _are_misplaced(names, labels):
        spare = [label for n, label in enumerate(labels) if label and n not in places.values()]
        raise InputError(
            f"The labels match the classes of {owner} only in part: no single label is {missing[0]!r}"
            + (f", and no class is {spare[0]!r}" if spare else "")
            + ". Spell them alike, in any order and case."
        )
    return None


def _are_misplaced(names: Sequence[str], labels: Sequence[str]) -> bool:
    """Whether a word stands within one of the other list, but not within its partner, as "dog" does with "dogs"."""
    for mine, theirs in ((names, labels), (labels, names)):
        text, words = "\n".join(map(_plain, theirs)), {word for other in theirs for word in _words(other)}
        for a, b in zip(map(_plain, mine), map(_plain, theirs), strict=False):
            if (a in words or (len(a) > 2 and a in text)) and a not in b and b not in a:
                return True
    return False


def _plain(name: str) -> str:
    return "".join(_words(name))


def _words(name: str) -> list[str]:
    """macOS stores a folder's accents apart from their letters."""
    return re.split(r"[\s_/-]+", unicodedata.normalize("NFKC", name).casefold().strip())


def _decode(content: bytes) -> str:
    if content.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return content.decode("utf-32", "replace")
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16", "replace")
    if content.count(0) > len(content) // 4:  # UTF-16 without its mark: the zeros are the high bytes
        return content.decode("utf-16-le" if content[1::2].count(0) > content[::2].count(0) else "utf-16-be", "replace")
    try:
        return content.decode()
    except UnicodeDecodeError:
        return content.decode("cp1252", "replace")
