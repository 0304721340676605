"""Exporting one mode of a module to ONNX, and knowing for which shapes the export holds."""

import logging
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper

from onnxcl.errors import Error, UnsupportedError
from onnxcl.importer.editing import remove
from onnxcl.importer.protos import graphs_in
from onnxcl.metadata import STOP_GRADIENT
from onnxcl.training.batches import leaves
from onnxcl.training.onnx.exporters.dynamo import slice_splits
from onnxcl.training.torch.calls import Call
from onnxcl.training.torch.check import check, reference
from onnxcl.training.torch.functional import Functional, variables_of

_OPSET = 20
_TRUE = "training mode"


class Export:
    """`open_axes` holds, for each of the call's arrays, the axes whose sizes should stay symbolic."""

    def __init__(
        self,
        module: Any,
        trainable: Collection[str],
        is_training: bool,
        call: Call,
        loss: Callable[..., Any] | None,
        open_axes: Sequence[Collection[int]],
    ) -> None:
        variables = variables_of(module)
        tensors = [x.detach().cpu().requires_grad_(name in trainable) for name, x in variables.items()]
        tensors += [torch.from_numpy(x.copy()) for x in leaves(call)]
        sizes = (*[None] * len(variables), *(dict.fromkeys(axes, torch.export.Dim.AUTO) for axes in open_axes))
        function = Functional(module, trainable, is_training, call, loss)
        self.layout, self.shapes = function.layout, [x.shape for x in leaves(call)]
        expected = reference(function, tensors)
        with _explained(module):
            program = torch.export.export(function, tuple(tensors), dynamic_shapes=(sizes,), strict=False)
            exported = torch.onnx.export(program, opset_version=_OPSET, optimize=False, verbose=False)
        self._model: onnx.ModelProto = exported.model_proto
        _mend(self._model)
        check(self._model, tensors, expected)
        traced = [node.meta["val"] for node in exported.exported_program.graph.find_nodes(op="placeholder")]
        traced = traced[len(traced) - len(self.shapes) :]
        self._sizes = [size if isinstance(size, int) else size.node.expr for x in traced for size in x.shape]
        assumptions = traced[0].fake_mode.shape_env
        self._guards, self._ranges = [guard.expr for guard in assumptions.guards], dict(assumptions.var_to_range)

    def fits(self, shapes: Sequence[Sequence[int]]) -> bool:
        """Whether the module would have taken the same path. The ONNX model itself checks none of this."""
        pairs = list(zip(self._sizes, (size for shape in shapes for size in shape), strict=True))
        symbols = {traced: size for traced, size in pairs if getattr(traced, "is_Symbol", False)}
        if any(size != (traced if isinstance(traced, int) else traced.subs(symbols)) for traced, size in pairs):
            return False
        if not all(
            self._ranges[symbol].lower <= size <= self._ranges[symbol].upper for symbol, size in symbols.items()
        ):
            return False
        # A guard on a symbol that has been replaced since is one that the sizes above have already expressed.
        results = (guard.subs(symbols) for guard in self._guards)
        return all(result.free_symbols or result for result in results)

    def model(self, inputs: Sequence[str], outputs: Sequence[str]) -> onnx.ModelProto:
        """With these names for the variables and the call's arrays, and for the outputs and the updates."""
        model = onnx.ModelProto()
        model.CopyFrom(self._model)
        _rename(model, {value.name: name for value, name in zip(model.graph.input, inputs, strict=True)})
        for value, name in zip(model.graph.output, outputs, strict=True):
            model.graph.node.append(helper.make_node("Identity", [value.name], [name]))
            value.name = name
        return model


@contextmanager
def _explained(module: Any) -> Iterator[None]:
    """Silences the exporter, which speaks of a function that the user never wrote, and gives its failure's cause."""
    log = logging.getLogger("torch.onnx")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except Error:
        raise
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        reason = str(cause).strip().partition("\n")[0].rstrip(".")
        raise UnsupportedError(
            f"PyTorch cannot export the {type(module).__name__} on this batch: {reason}. A branch that depends on data "
            "can be written with torch.where."
        ) from error
    finally:
        log.setLevel(level)


def _mend(model: onnx.ModelProto) -> None:
    slice_splits(model.graph)
    model.graph.initializer.append(numpy_helper.from_array(np.array(True), _TRUE))
    del model.graph.metadata_props[:]
    for scope, _ in graphs_in(model):
        del scope.value_info[:]
        for node in scope.node:
            remove(node.metadata_props, lambda entry: entry.key != STOP_GRADIENT)
            # Attention's dropout is written without a mode, which means never. Outside training its ratio is zero.
            if node.op_type == "Dropout" and len(node.input) == 2:
                node.input.append(_TRUE)


def _rename(model: onnx.ModelProto, names: Mapping[str, str]) -> None:
    """All other values get a prefix, since the exporter may have given one a parameter's name."""

    def renamed(name: str) -> str:
        return name and names.get(name, f"/{name}")

    for scope, _ in graphs_in(model):
        if isinstance(scope, onnx.GraphProto):
            for value in (*scope.input, *scope.output, *scope.initializer):
                value.name = renamed(value.name)
        else:
            scope.input[:], scope.output[:] = map(renamed, list(scope.input)), map(renamed, list(scope.output))
        for node in scope.node:
            node.input[:], node.output[:] = [*map(renamed, node.input)], [*map(renamed, node.output)]
