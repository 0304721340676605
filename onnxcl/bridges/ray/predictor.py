"""A model as a stage of Ray Data."""

import os
import warnings
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from onnxcl.bridges.ray.devices import claim
from onnxcl.converters import needs_conversion
from onnxcl.engine.feeds import check_names
from onnxcl.errors import InputError
from onnxcl.graph.dtypes import Data
from onnxcl.inference.exports import cached_export
from onnxcl.inference.row_independence import RowIndependence
from onnxcl.inference.session import InferenceSession
from onnxcl.tools.check.comparison import compare
from onnxcl.tools.check.tolerance import Tolerance, choose_tolerance

_NUMPY_NAMES = {"float": "float32", "double": "float64"}


class RayPredictor:
    """For `Dataset.map_batches`, which makes one in each actor. The outputs take the place of the inputs' columns."""

    def __init__(
        self,
        model: Any,
        *,
        columns: Mapping[str, str] | None = None,
        devices: Sequence[int | str] | None = None,
        **session_options: Any,
    ) -> None:
        """`columns` names the column of an input or an output, where that is not its own name."""
        if devices is not None and "device" in session_options:
            raise InputError("Give either device, for all the actors, or devices, to be shared out among them.")
        if isinstance(model, str | os.PathLike) and needs_conversion(model):
            model = cached_export(Path(model))
        if devices is not None:
            session_options["device"], self._claim = claim(devices)
        self.session = InferenceSession(model, **session_options)
        inputs, outputs, columns = self.session.get_inputs(), self.session.get_outputs(), columns or {}
        check_names(columns, [port.name for port in (*inputs, *outputs)], "tensor")
        self._inputs = [(port, columns.get(port.name, port.name)) for port in inputs]
        self._outputs = [columns.get(port.name, port.name) for port in outputs]
        self._has_fixed_batch = any(port.shape and isinstance(port.shape[0], int) for port in inputs)
        self._rows, self._runs_alone = RowIndependence(self.session._origin), False
        self._precision: str = session_options.get("precision", "fp32")

    @cached_property
    def _tolerance(self) -> Tolerance:
        return choose_tolerance(self.session._origin.model.proto, self._precision)

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        feed = {}
        for port, column in self._inputs:
            if column not in batch:
                raise InputError(
                    f"There is no column {column!r} for the input {port.name!r}, only {', '.join(map(repr, batch))}. "
                    f"Choose one, as in columns={{{port.name!r}: …}}."
                )
            feed[port.name] = _fitted(np.asarray(batch[column]), port.type, column)
        used = {column for _, column in self._inputs}
        results = {column: batch[column] for column in batch if column not in used}
        rows = len(batch[next(iter(batch))])
        for column, value in zip(self._outputs, self._run(feed, rows), strict=True):
            if column in results:
                raise InputError(f"An output would overwrite the column {column!r}. Give it another with columns=.")
            if np.shape(value)[:1] != (rows,):
                raise InputError(
                    f"The output {column!r} has shape {np.shape(value)} for a batch of {rows} rows. "
                    "Export the model with the batch as the first axis of each output."
                )
            results[column] = value
        return results

    def _run(self, feed: dict[str, Data], rows: int) -> list[Any]:
        """Ray chooses which rows share a batch, so no row's result may depend on that."""

        def alone(row: int) -> list[Any]:
            return self.session.run(None, {name: x[row : row + 1] for name, x in feed.items()})

        if not self._runs_alone:
            together = self.session.run(None, feed)
            if rows < 2 or self._has_fixed_batch or not feed or any(np.shape(x)[:1] != (rows,) for x in together):
                return together
            if (coupling := self._rows.coupling(feed, feed.keys())) is None:
                return together
            last = [x[-1:] for x in together]
            if not coupling.is_certain and not compare(last, alone(rows - 1), self._tolerance).problem:
                return together
            self._runs_alone = True
            warnings.warn(f"Each row will run alone: {coupling.cause}.", stacklevel=3)
        return [np.concatenate(parts) for parts in zip(*map(alone, range(max(rows, 1))), strict=True)]


def _fitted(x: Data, onnx_type: str, column: str) -> Data:
    """Readers choose a column's type, mostly 64 bits wide. Numbers become floats, or integers that can hold them."""
    element = onnx_type.removeprefix("tensor(").removesuffix(")")
    if x.dtype.kind == "O" and element != "string" and len(x) and isinstance(x[0], np.ndarray | list):
        if len(shapes := {np.shape(row) for row in x}) > 1:
            raise InputError(f"The column {column!r} has rows of {len(shapes)} shapes. Resize or pad them to one.")
        x = np.stack(list(x))
    if x.dtype.kind not in "biuf" or _NUMPY_NAMES.get(element, element) not in np.sctypeDict:
        return x
    with np.errstate(invalid="ignore"):
        converted = x.astype(_NUMPY_NAMES.get(element, element), copy=False)
    if converted.dtype.kind in "biu" and converted is not x and (converted != x).any():
        raise InputError(f"The column {column!r} has values that its input's type, {converted.dtype}, cannot hold.")
    return converted
