"""Turning a TensorFlow Lite graph's state into dataflow, where each change of a variable is a new tensor.

There are two kinds: tensors that a recurrent operator updates in place, and variables that have a handle.
"""

from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from onnxcl.converters.lite.graph import COPY, RECURRENT, Graph, Operator, Tensor
from onnxcl.errors import ConversionError

_Values = dict[Hashable, Tensor]  # what each variable holds


def remove_state(graph: Graph) -> list[tuple[Tensor, Tensor]]:
    """Make `graph` a fresh interpreter's first call. Returns each variable that it changes, before and after."""
    _follow_handles(graph)
    values = {x.variable: _cleared(x) for x in graph.all_tensors() if x.variable is not None and x.dtype is not None}
    setup = [body for x in graph.all_operators() if x.kind == "CALL_ONCE" for body in x.bodies]
    for body in setup:
        _rewrite(body, values)
    values = {variable: x if x.value is None else replace(x) for variable, x in values.items()}  # none is shared
    before = dict(values)
    _rewrite(graph, values)
    graph.operators[:0] = [operator for body in setup for operator in body.operators]
    return [(tensor, values[variable]) for variable, tensor in before.items() if values[variable] is not tensor]


def _cleared(tensor: Tensor) -> Tensor:
    """The interpreter heeds the zero point only for int8."""
    zero = tensor.quantization.zero_point[0] if tensor.quantization and tensor.dtype == np.int8 else 0
    value = np.full(tensor.stored_shape, zero, tensor.dtype)
    return replace(tensor, shape=list(value.shape), value=value, variable=None, index=-1)


def _is_handle(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.dtype is None and tensor.variable is not None


def _follow_handles(graph: Graph) -> None:
    """Note which variable each handle stands for, so that loops and branches need not pass them on."""
    for operator in graph.operators:
        if operator.kind == "VAR_HANDLE":
            operator.outputs[0].variable = (
                operator.options["container"] or b"",
                operator.options["shared_name"] or b"",
            )
        passed = operator.operands[1:] if operator.kind == "IF" else operator.operands
        for body in operator.bodies:
            for outer, inner in zip(passed, body.inputs, strict=False):
                if _is_handle(outer):
                    inner.variable = outer.variable
            _follow_handles(body)
            for inner, outer in zip(body.outputs, operator.outputs, strict=False):
                if _is_handle(inner):
                    outer.variable = inner.variable
            body.inputs, body.outputs = ([x for x in side if not _is_handle(x)] for side in (body.inputs, body.outputs))
        if operator.bodies:
            operator.inputs = [x for x in operator.inputs if not _is_handle(x)]
            operator.outputs = [x for x in operator.outputs if not _is_handle(x)]


def _rewrite(graph: Graph, values: _Values) -> None:
    def current(tensor: Tensor) -> Tensor:
        if tensor.variable is not None and tensor.variable not in values:
            raise ConversionError(
                f"The variable '{tensor.name}' is read before it has a value. Give it an initial one."
            )
        return tensor if tensor.variable is None else values[tensor.variable]

    def updated(tensor: Tensor) -> Tensor:
        if tensor.variable is None:
            return tensor
        values[tensor.variable] = _like(tensor)
        return values[tensor.variable]

    values |= {x.variable: x for x in graph.inputs if x.variable is not None}
    operators = []
    for operator in graph.operators:
        if operator.kind == "ASSIGN_VARIABLE":
            handle, value = operator.operands
            values[handle.variable] = current(value)
        elif operator.kind not in ("VAR_HANDLE", "CALL_ONCE"):
            changed = [x for x in operator.operands if x.variable is not None and operator.kind in RECURRENT]
            operator.kind = COPY if operator.kind == "READ_VARIABLE" else operator.kind
            operator.inputs = [x and current(x) for x in operator.inputs]
            _pass_variables(operator, values)
            operator.outputs = [updated(x) for x in (*operator.outputs, *changed)]
            operators.append(operator)
    graph.operators, graph.outputs = operators, [current(x) for x in graph.outputs]


def _pass_variables(operator: Operator, values: _Values) -> None:
    """Those that a loop or a branch uses become its further inputs and outputs."""
    used = dict.fromkeys(x.variable for body in operator.bodies for x in body.all_tensors() if x.variable in values)
    for body in operator.bodies:
        entering = {variable: _like(values[variable]) for variable in used}
        leaving = dict(entering)
        _rewrite(body, leaving)
        body.inputs += entering.values()
        is_condition = body is operator.options.get("cond_subgraph_index")
        if leaving.keys() != entering.keys() or (is_condition and leaving != entering):
            raise ConversionError(
                f"{operator} assigns to a variable that has no value yet, or in its condition.\n"
                "Give the variable an initial value, and assign to it in the body."
            )
        if not is_condition:
            body.outputs += leaving.values()
    for variable in used:
        operator.inputs.append(values[variable])
        values[variable] = _like(values[variable])
        operator.outputs.append(values[variable])


def _like(tensor: Tensor) -> Tensor:
    return replace(tensor, value=None, variable=None, index=-1, has_rank=True)
