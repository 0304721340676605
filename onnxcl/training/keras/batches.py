"""Batches as Keras takes them, flattened into a pass's inputs."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

from onnxcl.errors import InputError
from onnxcl.graph.dtypes import FLOAT32, Data
from onnxcl.training.source import Batch

Shape = tuple[int | None, ...]


def flattened(batch: Batch, has_own_step: bool) -> dict[str, Data]:
    """Floats become float32, as in Keras. Integers stay as they are, since the model converts them on the device.

    A step of the user's own may take parts of several lengths, such as examples with labels and without.
    """
    feed = {}
    for name, value in chain.from_iterable(map(_leaves, Batch._fields, batch)):
        array = np.asarray(value)
        if array.dtype.kind in "OSU" and all(isinstance(item, str | bytes) for item in array.flat) and array.ndim:
            feed[name] = array.astype(object)
            continue
        if array.dtype.kind not in "biuf" or not array.ndim:
            raise InputError(
                f"A batch's {name} must be an array of numbers or strings with a row for each example, not "
                f"{type(value).__name__} of {array.dtype}{list(array.shape)}."
            )
        feed[name] = array.astype(FLOAT32, copy=False) if array.dtype.kind == "f" else array
    rows = {name: len(array) for name, array in feed.items()}
    if batch.x is None or (len(set(rows.values())) != 1 and not has_own_step) or 0 in rows.values():
        raise InputError(f"A batch needs x, and the same number of rows in each part, at least one. It has {rows}.")
    return feed


def structure(part: Any) -> Hashable:
    """Equal for batches that are nested alike."""
    if isinstance(part, Mapping):
        return frozenset((key, structure(value)) for key, value in part.items())
    return tuple(map(structure, part)) if isinstance(part, list | tuple) else part is None


def rebuilt(name: str, part: Any, values: Mapping[str, Any]) -> Any:
    """A batch's part, with `values` in place of its arrays."""
    if isinstance(part, Mapping):
        return {key: rebuilt(f"{name}[{key!r}]", value, values) for key, value in part.items()}
    if isinstance(part, list | tuple):
        return tuple(rebuilt(f"{name}[{index}]", value, values) for index, value in enumerate(part))
    return None if part is None else values[name]


def fits(shape: Sequence[int], wanted: Shape) -> bool:
    return len(shape) == len(wanted) and all(size in (None, given) for given, size in zip(shape, wanted, strict=True))


def _leaves(name: str, part: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(part, Mapping):
        for key in sorted(part):
            yield from _leaves(f"{name}[{key!r}]", part[key])
    elif isinstance(part, list | tuple):
        for index, value in enumerate(part):
            yield from _leaves(f"{name}[{index}]", value)
    elif part is not None:
        yield name, part
