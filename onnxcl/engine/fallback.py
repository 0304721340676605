"""Running the nodes that have no lowering on the host: in onnxruntime, or in ONNX's reference where that lacks them."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import onnx

from onnxcl.engine.isolation import Failure, Isolated, Recipe
from onnxcl.errors import InputError, UnsupportedError
from onnxcl.importer.model import Model

_NEWEST_IR = 10  # onnxruntime lags behind ONNX, and later versions only add types
_EMBEDDED_BYTES = 2**30  # of weights; any more are fed as inputs, since a serialised model must stay under 2 GB


class Region:
    """Nodes that the host runs together. It is made for the types of the first values that it is given."""

    def __init__(self, model: Model, numbers: Sequence[int], live: frozenset[str]) -> None:
        self._model, self._numbers = model, numbers
        made = {name: None for number in numbers for name in model.nodes[number].output if name}
        self.reads = list({name: None for number in numbers for name in model.reads[number] if name not in made})
        self._outputs = [name for name in made if name in live]
        self._session = Isolated()

    def run(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """`feed` holds what the region reads, initializers aside."""

        def recipe() -> Recipe:
            weights = self._too_large([name for name in self.reads if name not in feed])
            return Recipe(self._extract({**feed, **weights}).SerializeToString(), weights)

        try:
            results = self._session.run(recipe, self._outputs, feed)
        except Failure as failure:
            if failure.is_open:
                raise InputError(
                    f"{self._labels()} failed on the CPU fallback: {failure.message.rstrip('.')}. "
                    "Check its inputs and attributes."
                ) from None
            raise UnsupportedError(
                f"{self._labels()} cannot run on the device or on the CPU fallback. "
                f"Export the model with standard operators. onnxruntime says: {failure.message}"
            ) from None
        return {name: _as_value(x) for name, x in zip(self._outputs, results, strict=True)}

    def _too_large(self, names: Sequence[str]) -> dict[str, Any]:
        sizes = {name: self._model.initializer(name).nbytes for name in names}  # reading one also checks it
        totals = zip(sorted(sizes, key=sizes.__getitem__), accumulate(sorted(sizes.values())), strict=True)
        return {name: self._model.initializer(name) for name, total in totals if total > _EMBEDDED_BYTES}

    def _extract(self, feed: Mapping[str, Any]) -> onnx.ModelProto:
        model = self._model
        graph = onnx.helper.make_graph(
            [model.nodes[number] for number in self._numbers],
            "fallback",
            [onnx.helper.make_value_info(name, self._type_of(name, value)) for name, value in feed.items()],
            [onnx.helper.make_empty_tensor_value_info(name) for name in self._outputs],
            [model.tensor(name) for name in self.reads if name not in feed],
        )
        version = min(max(model.outline.ir_version, 4), _NEWEST_IR)
        return onnx.helper.make_model(graph, opset_imports=model.outline.opset_import, ir_version=version)

    def _type_of(self, name: str, value: Any) -> onnx.TypeProto:
        declared: onnx.TypeProto | None = next((x.type for x in self._model.inputs if x.name == name), None)
        if declared is not None and not declared.HasField("tensor_type"):
            return declared
        if isinstance(value, np.ndarray):
            return onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(value.dtype), None)
        if isinstance(value, list) and value and isinstance(value[0], np.ndarray):
            return onnx.helper.make_sequence_type_proto(self._type_of("", value[0]))
        if (inferred := self._model.type_of(name)).WhichOneof("value"):
            return inferred
        raise UnsupportedError(
            f"The type of {name!r}, which {self._labels()} reads, is unknown. Declare it in the model."
        )

    def _labels(self) -> str:
        return ", ".join(map(self._model.label, self._numbers[:3])) + (", …" if len(self._numbers) > 3 else "")


def _as_value(result: Any) -> Any:
    return np.asarray(result, order="C") if isinstance(result, np.ndarray | np.generic) else result
