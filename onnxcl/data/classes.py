"""Which of a model's outputs stands for which class of the data."""

import os
import re
from collections.abc import Mapping, Sequence
from itertools import chain, count
from pathlib import Path
from typing import TypeAlias

import numpy as np

from onnxcl.data.labels import find_names, match_labels, read_labels, stored_labels
from onnxcl.errors import InputError
from onnxcl.graph.dtypes import Data

Labels: TypeAlias = Sequence[str] | str | os.PathLike[str]  # the names, or a file that has one a line


class Classes:
    """The classes in the order of the model's outputs. The first part of the data sets it, and the others follow."""

    def __init__(self, width: int | None, metadata: Mapping[str, str], notices: list[str]) -> None:
        self._width = 2 if width == 1 else width  # a single output tells two classes apart
        self._notices = notices
        self._stored = stored_labels(metadata, self._width) or []
        self.names: list[str] | None = None  # by output; one that stands for no class has ""
        self._outputs: dict[str, int] = {}  # by the first part's names

    def settle(self, own: Sequence[str] | None, y: Data | None, given: Labels | None, path: Path) -> None:
        """Sets the order. `own` holds the data's names for its class numbers `y`, to be matched with those `given`."""
        if isinstance(given, str | os.PathLike):
            given = read_labels(Path(given), *filter(None, (self._width, _class_count(own, y))))
        if given is not None:
            self.names = list(map(str, given))
            places = self._places_in_labels(own or [], self.names, path)
        elif own:
            self.names = self._merged_with_stored(own)
            places = {name: n for n, name in enumerate(self.names)}
        else:
            self.names, places = self._stored or None, {}
            if self.names:
                self._notices.append(f"'{path}' names no classes, so its numbers are taken for those of the model.")
        self._outputs = {name: places[name] for name in own or ()}
        if self.names and self._width and len(self.names) != self._width:
            what = f"'{path}' has {len(self.names)} classes"
            if len(self.names) > self._width:
                raise InputError(
                    f"{what}, but the model has {self._width} outputs. Give it a last layer of {len(self.names)}."
                )
            self._notices.append(f"{what}, so only that many of the model's {self._width} outputs are used.")

    def settle_for_scoring(self, own: Sequence[str] | None, path: Path) -> None:
        """A model that is not trained cannot take on new classes, so its stored ones must be those of the data."""
        self.settle(own, None, self._stored or None, path)

    def numbered(self, own: Sequence[str] | None, y: Data | None, path: Path) -> Data | None:
        """The targets `y`, renumbered from the order of the names `own` to that of the model's outputs."""
        if not own and y is not None and list(self._outputs.values()) != list(range(len(self._outputs))):
            raise InputError(
                f"'{path}' only numbers its classes, which the training data and the model order differently. "
                "Name them in a .npz file, in an array called classes."
            )
        if not own or y is None or own == self.names:
            return y
        if self._outputs:  # a list of labels may have renamed them
            names, outputs = list(self._outputs), list(self._outputs.values())
            known = {name: outputs[n] for name, n in find_names(own, names).items()}
            known = find_names([name for name in own if name not in known], self.names or []) | known
        elif all(name.isdecimal() for name in own) and not find_names(own, self.names or []):
            known = {name: int(name) for name in own}
        elif self.names:
            known = find_names(own, self.names)
        else:
            raise InputError(
                f"'{path}' names its classes, but the training data only numbers them. "
                "Give the names in the order of those numbers with --labels (classes= in Python)."
            )
        if unknown := [name for name in own if name not in known]:
            raise InputError(
                f"'{path}' has the class {unknown[0]!r}, which the training data lacks. Rename or move it."
            )
        return _renumbered(y, np.array([known[name] for name in own]), len(self.names or own), path)

    def _places_in_labels(self, own: Sequence[str], labels: list[str], path: Path) -> dict[str, int]:
        places = match_labels(own, labels, f"'{path}'")
        if places is not None:
            return places
        if len(own) != len(labels):
            raise InputError(
                f"'{path}' has {len(own)} classes, and none is named as one of the {len(labels)} labels. "
                "Spell them alike, or give one label for each class."
            )
        if list(own) == sorted(own) and list(own) != sorted(own, key=_natural_sort_key):
            raise InputError(
                f"No label is the name of a class of '{path}', and their order is in doubt: digits or capitals sort "
                "them otherwise than a file manager does. Name the classes as their labels, or by number from 0."
            )
        pairs = ", ".join(f"{name} is {label}" for name, label in zip(own[:5], labels, strict=False))
        more = " ..." if len(own) > 5 else ""
        self._notices.append(f"The labels rename the classes of '{path}' in order: {pairs}{more}.")
        return {name: n for n, name in enumerate(own)}

    def _merged_with_stored(self, own: Sequence[str]) -> list[str]:
        """A class that the model knows keeps its output. A new one takes a spare one, or else an absent class's."""
        places = find_names(own, self._stored)
        if not places or len(set(own)) < len(own) or (self._width and len(own) > self._width):
            return list(own)
        names, taken = dict(enumerate(self._stored)), set(places.values())
        spare = (n for n in range(self._width or 0) if not names.get(n))
        free = (n for n in chain(spare, count()) if n not in taken)
        for name in own:
            output = places[name] if name in places else next(free)
            taken.add(output)
            names[output] = name
        self._notices.append(f"The model knows {len(places)} of the {len(own)} classes, which keep their outputs.")
        return [names.get(n, "") for n in range(max(names) + 1)]


def _class_count(names: Sequence[str] | None, y: Data | None) -> int | None:
    if names:
        return len(names)
    return int(y.max()) + 1 if y is not None and y.dtype.kind in "iu" else None


def _natural_sort_key(name: str) -> list[str | int]:
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name.casefold())]


def _renumbered(y: Data, outputs: Data, width: int, path: Path) -> Data:
    """Moves class n to `outputs[n]`. `y` holds class numbers in any shape, or rows with a column for each class."""
    has_columns = y.ndim > 1 and y.shape[-1] == len(outputs) > 1 and (y.ndim == 2 or y.dtype.kind == "f")
    if np.array_equal(outputs, np.arange(width if has_columns else len(outputs))):
        return y
    if has_columns:
        moved = np.zeros((*y.shape[:-1], width), y.dtype)
        moved[..., outputs] = y
        return moved
    if y.dtype.kind not in "biuf" or (y % 1).any():
        raise InputError(f"The targets of '{path}' are no class numbers, so its classes must be in the model's order.")
    is_class = (y >= 0) & (y < len(outputs))  # a mask may have another number for what it ignores
    moved = np.where(is_class, outputs[np.where(is_class, y, 0).astype(np.int64)], y)
    return moved.astype(y.dtype if y.dtype.kind == "f" else np.int64)
