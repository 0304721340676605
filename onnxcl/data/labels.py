"""A classifier's best answers, and the names of its classes."""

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
            has_one_long_axis = max(rest) > 1 and max(rest) == math.prod(rest)
            holds_class_numbers = x.dtype.kind in "iu" and x.itemsize > 1  # bytes are a quantised model's scores
            if has_one_long_axis and not holds_class_numbers:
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
    """One label a line. If `counts` are given, any other number of labels is refused: it would shift the answers."""
    try:
        text = path.read_bytes().decode("utf-8")
    except OSError as error:
        raise InputError(f"The labels '{path}' cannot be read: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"'{path}' is not UTF-8: it may be UTF-16 or in a code page. Save it as UTF-8.") from error
    if "\0" in text:
        raise InputError(f"'{path}' holds NUL characters, as UTF-16 does. Save it as UTF-8, without them.")
    # Files that were joined each bring a byte order mark, and old editors end a file with Ctrl-Z.
    text = text.replace("\ufeff", "").rstrip("\x1a").rstrip()
    # Not splitlines, which also breaks at characters that a label may hold.
    lines = [" ".join(line.split()) for line in re.split(r"\r*\n|\r", text)]
    filled = [line for line in lines if line]
    if not counts or len(filled) in counts:
        return filled
    if lines[0] and len(lines) in counts:  # a blank line within the list stands for a class that has no name
        return lines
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
    if not isinstance(names, list) or (classes and len(names) > classes):
        return None
    return list(map(str, names))


def name_outputs(labels: Path | None, metadata: Mapping[str, str], classes: int) -> list[str] | None:
    """A label for each output. Where the model knows its classes, the file cannot move one to another output."""
    stored = stored_labels(metadata, classes) or []
    unnamed = [""] * (classes - len(stored))
    if labels is None:
        return stored + unnamed if stored else None
    given = read_labels(labels, classes)
    found = find_names(stored, given)
    if found and all(n < len(stored) and stored[n] == name for name, n in found.items()):  # perhaps some are renamed
        return given
    places = match_labels(list(filter(None, stored)), given, "the model")
    if not places:
        return given
    return [given[places[name]] if name else "" for name in stored] + unnamed


def find_names(names: Sequence[str], labels: Sequence[str]) -> dict[str, int]:
    """The place of each name that is one of the labels, and only one. Case and separators count only in a tie."""
    places: dict[str, int] = {}
    for spelling in (str, _normalised):
        taken = set(places.values())
        open_names, open_places = defaultdict(list), defaultdict(list)  # by spelling
        for name in filter(None, set(names) - places.keys()):
            open_names[spelling(name)].append(name)
        for n, label in enumerate(labels):
            if n not in taken:
                open_places[spelling(label)].append(n)
        for key, alike in open_names.items():
            if len(alike) == 1 and len(open_places[key]) == 1:
                places[alike[0]] = open_places[key][0]
    return places


def match_labels(names: Sequence[str], labels: Sequence[str], owner: str) -> dict[str, int] | None:
    """The place of each class among the labels, or None if these are all new names, which can only go by order."""
    places = find_names(names, labels)
    missing = [name for name in names if name not in places]
    if not missing or list(names) == list(labels):
        return places | {name: labels.index(name) for name in missing}
    if not places and all(map(str.isdecimal, names)) and sorted(map(int, names)) == list(range(len(labels))):
        return {name: int(name) for name in names}
    if places or _are_misplaced(names, labels):
        spare = [label for n, label in enumerate(labels) if label and n not in places.values()]
        also = f", and no class is {spare[0]!r}" if spare else ""
        raise InputError(
            f"The labels match the classes of {owner} only in part: no single label is {missing[0]!r}{also}. "
            "Spell them alike, in any order and case."
        )
    return None


def _are_misplaced(names: Sequence[str], labels: Sequence[str]) -> bool:
    """Whether an entry occurs within an entry of the other list, as "dog" does in "dogs", but in another place."""
    for entries, others in ((names, labels), (labels, names)):
        text = "\n".join(map(_normalised, others))
        words = {word for other in others for word in _words(other)}
        for entry, partner in zip(map(_normalised, entries), map(_normalised, others), strict=False):
            occurs = entry in words or (len(entry) > 2 and entry in text)
            if occurs and entry not in partner and partner not in entry:
                return True
    return False


def _normalised(name: str) -> str:
    return "".join(_words(name))


def _words(name: str) -> list[str]:
    """The words in lower case and in one Unicode form, since macOS stores a folder's accents apart from the letters."""
    return re.split(r"[\s_/-]+", unicodedata.normalize("NFKC", name).casefold().strip())
