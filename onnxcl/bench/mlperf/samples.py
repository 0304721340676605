"""The samples that LoadGen's queries name by their numbers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx

from onnxcl.bench.workload import make_workload
from onnxcl.engine.feeds import Port
from onnxcl.errors import InputError
from onnxcl.graph.dtypes import Data
from onnxcl.importer.protos import required_inputs
from onnxcl.training.datasets.loading import Dataset

_FEWEST_SEEDED = 16


@dataclass(frozen=True)
class Samples:
    count: int
    batch: int  # the most in a call
    rows: Mapping[str, Any]  # the inputs that have a row for each sample
    common: Mapping[str, Data] = field(default_factory=dict)  # the inputs that are the same for all
    is_fixed: bool = False  # whether the model takes no fewer than `batch`
    labels: Data | None = None

    def feed(self, numbers: Sequence[int], size: int) -> dict[str, Data]:
        """These samples, with the last repeated up to `size`, since a new size could make a timed call compile."""
        chosen = np.array(list(numbers) + [numbers[-1]] * (size - len(numbers)))
        return {**self.common, **{name: np.asarray(x[chosen]) for name, x in self.rows.items()}}


def seeded(source: str, model: onnx.ModelProto, batch: int | None) -> Samples:
    """Random samples. Where a model fixes its batch size, a sample is all that one call takes."""
    one, count = make_workload(source, model, None).feed, max(batch or 1, _FEWEST_SEEDED)
    try:
        many = make_workload(source, model, count).feed
    except InputError:
        many = one
    rows = {name: x for name, x in many.items() if x.shape != one[name].shape}
    if not rows:
        make_workload(source, model, batch)  # refuses any size but the model's own
        return Samples(1, 1, {}, one)
    return Samples(count, batch or 1, rows, {name: x for name, x in one.items() if name not in rows})


def labelled(data: Dataset, model: onnx.ModelProto, batch: int | None) -> Samples:
    ports = [Port(value) for value in required_inputs(model)]
    rows = {}
    for port, x in zip(ports, data.x if isinstance(data.x, list) else [data.x], strict=True):
        is_castable = (
            isinstance(x, np.ndarray) and port.dtype is not None and np.can_cast(x.dtype, port.dtype, "same_kind")
        )
        rows[port.name] = x.astype(port.dtype, copy=False) if is_castable else x
    if data.y is None:
        raise InputError("The data has no labels. Store them beside the inputs, as y.")
    labels = np.asarray(data.y)
    labels = labels.argmax(1) if labels.ndim == 2 and labels.shape[1] > 1 else labels.ravel()
    if len(labels) != len(data.y) or (labels != labels.astype(np.int64)).any():
        raise InputError("Accuracy needs a class for each sample, as a whole number, a name or a one-hot row.")
    fixed = next((port.shape[0] for port in ports if port.shape and isinstance(port.shape[0], int)), None)
    if fixed and batch not in (None, fixed):
        raise InputError(f"The model's batch size is fixed, and is not {batch}. Leave --batch out.")
    return Samples(len(labels), fixed or batch or 1, rows, is_fixed=bool(fixed), labels=labels.astype(np.int64))


def classes(outputs: Sequence[Any], size: int) -> Data:
    """The class of each of `size` samples, from the first output."""
    first = np.asarray(outputs[0])
    if first.shape[:1] == (size,) and first.size == size and first.dtype.kind in "iub":
        return first.ravel().astype(np.int64)
    if first.shape[:1] == (size,) and first.size > size and first.size == size * max(first.shape[1:]):
        return np.asarray(first.reshape(size, -1).argmax(1), np.int64)
    raise InputError(
        "Accuracy needs a classifier, whose first output is a class or a row of scores for each sample. "
        f"This model gives {first.dtype} of shape {first.shape} for a batch of {size}."
    )
