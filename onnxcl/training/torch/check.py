"""Comparing an export with the module itself, since PyTorch's exporter drops some arguments without a word."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from onnxcl.errors import InputError, UnsupportedError
from onnxcl.graph.dtypes import Data
from onnxcl.importer.editing import nested
from onnxcl.importer.operator_sets import RANDOM
from onnxcl.training.torch.functional import Functional

_TOLERANCE = 1e-3  # of the largest value
_SHARE = 0.9  # of the values must agree. Rounding may tip a comparison in the others


class _WithoutDropout(TorchDispatchMode):
    """Each mask is its own mean, which dropout then divides by."""

    def __torch_dispatch__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if function is torch.ops.aten.bernoulli_.float:
            return args[0].fill_(args[1] if len(args) > 1 else 0.5)
        return function(*args, **(kwargs or {}))


def reference(function: Functional, tensors: Sequence[Any]) -> dict[str, Data]:
    """The outputs, as PyTorch computes them."""
    try:
        with torch.random.fork_rng(devices=[]), _WithoutDropout():
            return {name: x.detach().numpy() for name, x in function.eagerly(tensors).items()}
    except (RuntimeError, TypeError, ValueError, IndexError) as error:
        raise InputError(f"The module or its loss fails on this batch, in PyTorch too: {error}") from error


def check(model: onnx.ModelProto, tensors: Sequence[Any], expected: Mapping[str, Data]) -> None:
    """Passes a model that draws for more than dropout, or that onnxruntime has no kernels for."""
    plain = onnx.ModelProto()
    plain.CopyFrom(model)
    for node in nested(plain.graph.node):
        if node.op_type == "Dropout":
            del node.input[2:]
        elif node.op_type in RANDOM:
            return
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_mem_reuse, options.log_severity_level = False, 4
    errors = onnxruntime.capi.onnxruntime_pybind11_state
    try:
        session = onnxruntime.InferenceSession(plain.SerializeToString(), options, ["CPUExecutionProvider"])
    except (errors.NotImplemented, errors.InvalidGraph, errors.Fail):
        return
    feed = {value.name: x.detach().numpy().copy() for value, x in zip(plain.graph.input, tensors, strict=True)}
    for (name, theirs), ours in zip(expected.items(), session.run(None, feed), strict=False):
        limit = _TOLERANCE * max(float(np.abs(theirs[np.isfinite(theirs)]).max(initial=0)), _TOLERANCE)
        is_close = ours.shape == theirs.shape and np.isclose(ours, theirs, 0, limit, equal_nan=True)
        if np.sum(is_close) < _SHARE * theirs.size:
            raise UnsupportedError(
                f"PyTorch's export of the module computes another {name!r} than the module does. Its exporter has "
                "mistaken an operation: write the less common ones with simpler functions."
            )
