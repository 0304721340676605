"""The start of a function that no device can run: its strings and lookup tables, and whatever they are made from."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray
from tensorflow.python.eager import wrap_function

from onnxcl.converters.failures import gist
from onnxcl.errors import InputError, UnsupportedError
from onnxcl.graph.graph import in_order

HOST_SCOPE = "onnxcl.host"  # in the names of other operations that belong there


@dataclass(frozen=True)
class HostPart:
    arguments: Sequence[str]  # the inputs of the whole function that it reads
    results: Mapping[str, Any]  # the tensors that the rest reads, by their names as its inputs
    function: Callable[..., Any]

    def extended(self, feed: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
        """`feed` with the results, and without its strings."""
        try:
            results = self.function(*(tf.constant(feed[name]) for name in self.arguments))
        except tf.errors.OpError as error:
            raise InputError(f"The data does not fit the model. TensorFlow says: {gist(error)}") from error
        numbers = {name: x for name, x in feed.items() if x.dtype.kind not in "OSU"}
        return {name: np.asarray(x) for name, x in zip(self.results, results, strict=True)} | numbers


def split_host_part(function: Any, arguments: Sequence[str]) -> HostPart | None:
    """`arguments` names the inputs of a concrete function that it has not captured."""

    def operands(operation: Any) -> list[Any]:
        return [x.op for x in operation.inputs]

    assignments = [operation for operation in function.graph.get_operations() if operation.type.startswith("Assign")]
    needed = in_order([*(x.op for x in function.outputs), *assignments], operands)
    hosted = set(in_order(filter(_needs_host, needed), operands))
    if not hosted:
        return None
    if read := next((x for x in hosted if x.type in ("ReadVariableOp", "ResourceGather")), None):
        raise UnsupportedError(
            f"A string or a lookup depends on the variable at '{read.name}'. They run on the host before the step, "
            "so only at the start of a model."
        )
    computed = {x for x in hosted if x.type not in ("Const", "Placeholder")}
    crossing = {x.name: x for user in needed if user not in hosted for x in user.inputs if x.op in computed}
    crossing |= {x.name: x for x in function.outputs if x.op in computed}
    inputs = {name: x for name, x in zip(arguments, function.inputs, strict=False) if x.op in hosted}
    results = {f"host.{number}": x for number, x in enumerate(crossing.values())}
    whole = wrap_function.WrappedFunction(function.graph, wrap_function.VariableHolder())
    return HostPart(list(inputs), results, whole.prune(list(inputs.values()), list(results.values())))


def _needs_host(operation: Any) -> bool:
    has_strings = any(x.dtype == tf.string and x.op.type != "Const" for x in operation.inputs)
    return has_strings or operation.type.startswith("LookupTable") or HOST_SCOPE in operation.name
