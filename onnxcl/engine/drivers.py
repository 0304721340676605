"""The operators that the host drives between stages: control flow, sequences and optionals.

A sequence is a list of tensors, and an optional is None or its element. Tensors stay on the device: the host reads only
conditions, counts and positions.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, TypeVar

import numpy as np
import onnx

from onnxcl.engine.feeds import Port
from onnxcl.engine.values import Tensors, on_host, starts
from onnxcl.errors import InputError, ModelError, UnsupportedError
from onnxcl.graph.node import check_shape
from onnxcl.importer.iterations import ALLOWED, CONTINUED, LENGTH, MOST_ITERATIONS, result_name
from onnxcl.importer.model import Model
from onnxcl.operators.control_flow import common_length, count_states, scan_layouts
from onnxcl.operators.registry import call_with
from onnxcl.runtime.array import Array

Driver = TypeVar("Driver", bound=Callable[..., list[Any]])
DRIVERS: dict[str, tuple[Callable[..., list[Any]], inspect.Signature]] = {}


@dataclass(frozen=True)
class Body:
    """A subgraph, bound to the outer values that it reads."""

    model: Model
    run: Callable[..., list[Any]]
    run_with: Callable[..., dict[str, Any]]  # takes more values, by name, before the inputs, and gives all by name


def driver(name: str) -> Callable[[Driver], Driver]:
    """Register a function that returns a node's outputs. It is called as a lowering is, and may ask for `tensors`."""

    def register(function: Driver) -> Driver:
        DRIVERS[name] = function, inspect.signature(function)
        return function

    return register


def drive(node: onnx.NodeProto, opset: int, inputs: list[Any], tensors: Tensors, bodies: dict[str, Body]) -> list[Any]:
    results: list[Any] = call_with(*DRIVERS[node.op_type], node, inputs, bodies, opset=opset, tensors=tensors)
    if len(results) < len(node.output):
        raise ModelError(f"it has {len(node.output)} outputs, but makes only {len(results)}")
    return results


@driver("If")
def if_(condition: Any, *, then_branch: Body, else_branch: Body) -> list[Any]:
    return (then_branch if _number(condition, "the condition") else else_branch).run()


@driver("Loop")
def loop(limit: Any = None, condition: Any = None, *initial: Any, body: Body, tensors: Tensors) -> list[Any]:
    """As in onnxruntime, the body's condition counts even if the node was given none."""
    iterations = np.inf if limit is None else _number(limit, "the trip count")
    condition = np.array(True) if condition is None else on_host(condition)
    states, rows, model = list(initial), list[list[Any]](), body.model
    if len(model.outputs) <= len(states) or len(model.inputs) != len(states) + 2:
        raise ModelError(f"its body does not take and give a condition and {len(states)} state(s)")
    begins = iterations > 0 and _number(condition, "the condition")
    if begins and (together := _loop_in_stages(iterations, condition, list(initial), body, tensors)) is not None:
        return together
    is_counted = model.source(model.outputs[0].name) == model.inputs[1].name
    while len(rows) < iterations and _number(condition, "the condition"):
        again, *results = body.run(np.array(len(rows), np.int64), condition, *states)
        condition = condition if is_counted else on_host(again)
        rows.append(results[len(states) :])
        states = results[: len(states)]
    stacks = (
        tensors.stack([row[n] for row in rows], 0) if rows else _empty_stack(model, value, 0)
        for n, value in enumerate(model.outputs[len(states) + 1 :])
    )
    return [*states, *stacks]


def _loop_in_stages(limit: float, condition: Any, states: list[Any], body: Body, tensors: Tensors) -> list[Any] | None:
    """A loop that runs at least once, with many iterations to a stage. None if its body does not allow that."""
    stacks: list[list[Any]] = [[] for _ in body.model.outputs[len(states) + 1 :]]
    done, goes_on = 0, True
    while goes_on:
        allowed = np.array(min(limit - done, MOST_ITERATIONS + 1), np.int32)
        results = body.run_with({ALLOWED: allowed}, np.array(done, np.int64), condition, *states)
        if CONTINUED not in results:
            return None
        continued, length = _number(results[CONTINUED], "the count"), int(results[LENGTH])
        goes_on, count = continued == length, min(continued + 1, length)
        done += count
        for place in range(len(states) + len(stacks)):
            result: Any = results.get(result_name(place + 1))
            if place >= len(states):
                stacks[place - len(states)].append(result if goes_on else tensors.split(result, 0, [(0, count)])[0])
            elif isinstance(states[place], list | None):
                sequence, elements = _sequence(states[place]), tensors.rows(result, count)
                _of_one_type([*sequence[:1], elements[0]])
                states[place] = sequence + elements
            elif result is not None:
                states[place] = result
    return [*states, *(parts[0] if len(parts) == 1 else tensors.concat(parts, 0) for parts in stacks)]


@driver("Scan")
def scan(
    *inputs: Any,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    directions: Sequence[int] = (),
    opset: int,
    tensors: Tensors,
) -> list[Any]:
    if opset < 9:
        return _scan_batches(inputs[0], inputs[1:], body, num_scan_inputs, directions, tensors)
    count = count_states(len(inputs), num_scan_inputs)
    layouts = scan_layouts(num_scan_inputs, scan_input_axes, scan_input_directions)
    lines = [
        tensors.unstack(_tensor(x), axis)[:: -1 if back else 1]
        for x, (axis, back) in zip(inputs[count:], layouts, strict=True)
    ]
    states, columns = _scan_lines(body, list(inputs[:count]), lines)
    layouts = scan_layouts(len(columns), scan_output_axes, scan_output_directions)
    stacks = (
        tensors.stack(column[:: -1 if back else 1], axis) if column else _empty_stack(body.model, value, axis)
        for column, (axis, back), value in zip(columns, layouts, body.model.outputs[count:], strict=True)
    )
    return [*states, *stacks]


def _scan_lines(body: Body, states: list[Any], lines: list[list[Any]]) -> tuple[list[Any], list[list[Any]]]:
    """The last states, and each other output's value in each iteration."""
    common_length([len(line) for line in lines])
    if len(body.model.outputs) < len(states):
        raise ModelError(f"its body does not give {len(states)} state(s)")
    columns: list[list[Any]] = [[] for _ in body.model.outputs[len(states) :]]
    for elements in zip(*lines, strict=True):
        results = body.run(*states, *elements)
        states = results[: len(states)]
        for column, x in zip(columns, results[len(states) :], strict=True):
            column.append(x)
    return states, columns


def _scan_batches(
    lengths: Any, inputs: Sequence[Any], body: Body, scanned: int, directions: Sequence[int], tensors: Tensors
) -> list[Any]:
    """Opset 8's Scan: axis 0 is a batch of separate scans along axis 1, whose outputs are padded with zeros."""
    count, layouts = count_states(len(inputs), scanned), scan_layouts(scanned, (), directions)
    samples = [tensors.unstack(_tensor(x), 0) for x in inputs]
    batch = int(common_length([len(sample) for sample in samples]))
    longest = int(common_length([x.shape[tensors.axis(1, len(x.shape))] for x in inputs[count:]]))
    lengths = np.full(batch, longest) if lengths is None else on_host(_tensor(lengths))
    if (
        lengths.shape != (batch,)
        or lengths.dtype.kind not in "iu"
        or not all(0 < length <= longest for length in lengths)
        or not batch
    ):
        raise InputError(f"it needs {batch or 'some'} lengths from 1 to {longest}, but has {lengths.tolist()}")
    rows = []
    for length, *sample in zip(lengths, *samples, strict=True):
        lines = [
            tensors.unstack(x, 0)[:length][:: -1 if back else 1]
            for x, (_, back) in zip(sample[count:], layouts, strict=True)
        ]
        states, columns = _scan_lines(body, sample[:count], lines)
        padded = (column + [np.zeros(column[0].shape, column[0].dtype)] * (longest - length) for column in columns)
        rows.append([*states, *(tensors.stack(column, 0) for column in padded)])
    return [tensors.stack(column, 0) for column in zip(*rows, strict=True)]


def _empty_stack(body: Model, output: onnx.ValueInfoProto, axis: int) -> Any:
    """A stack of no values. As in onnxruntime, sizes that the body does not declare are 0."""
    declared = body.type_of(output.name).tensor_type
    if not declared.elem_type:
        raise UnsupportedError(
            f"it never iterates, and the type of {output.name!r} is unknown. Declare it in the model"
        )
    shape = [max(dim.dim_value, 0) for dim in declared.shape.dim]
    check_shape((0, *shape))
    shape.insert(Tensors.axis(axis, len(shape) + 1), 0)
    return np.empty(shape, Port(onnx.ValueInfoProto(name=output.name, type=body.type_of(output.name))).dtype)


@driver("SequenceMap")
def sequence_map(sequence: Any, *others: Any, body: Body) -> list[Any]:
    length = int(common_length([len(_sequence(sequence)), *(len(x) for x in others if isinstance(x, list))]))
    rows = [body.run(*(x[n] if isinstance(x, list) else x for x in (sequence, *others))) for n in range(length)]
    return [[row[n] for row in rows] for n in range(len(body.model.outputs))]


@driver("SequenceEmpty")
def sequence_empty(*, dtype: int = onnx.TensorProto.FLOAT) -> list[Any]:
    """An empty list has no element type: the first insertion gives it one."""
    return [[]]


@driver("SequenceConstruct")
def sequence_construct(*elements: Any) -> list[Any]:
    return [_of_one_type(list(elements))]


@driver("SequenceLength")
def sequence_length(sequence: Any) -> list[Any]:
    return [np.array(len(_sequence(sequence)), np.int64)]


@driver("SequenceAt")
def sequence_at(sequence: Any, position: Any) -> list[Any]:
    return [_sequence(sequence)[_place(sequence, position)]]


@driver("SequenceInsert")
def sequence_insert(sequence: Any, tensor: Any, position: Any = None) -> list[Any]:
    _of_one_type([*_sequence(sequence)[:1], tensor])
    place = len(sequence) if position is None else _place(sequence, position, extra=1)
    return [[*sequence[:place], tensor, *sequence[place:]]]


@driver("SequenceErase")
def sequence_erase(sequence: Any, position: Any = None) -> list[Any]:
    place = _place(sequence, np.array(-1) if position is None else position)
    return [sequence[:place] + sequence[place + 1 :]]


@driver("SplitToSequence")
def split_to_sequence(x: Any, split: Any = None, *, axis: int = 0, keepdims: int = 1, tensors: Tensors) -> list[Any]:
    if split is None and not keepdims:
        return [tensors.unstack(_tensor(x), axis)]
    length = _tensor(x).shape[tensors.axis(axis, len(x.shape))]
    sizes: Any = 1 if split is None else on_host(_tensor(split)).tolist()
    if isinstance(sizes, int) and sizes > 0:
        sizes = [min(sizes, length - start) for start in starts(length, sizes)]
    if (
        np.ndim(sizes) != 1
        or not all(type(size) is int for size in sizes)
        or min(sizes, default=0) < 0
        or sum(sizes) != length
    ):
        raise InputError(f"an axis of size {length} cannot be split by {sizes}")
    return [tensors.split(x, axis, list(zip(accumulate(sizes, initial=0), sizes, strict=False)))]


@driver("ConcatFromSequence")
def concat_from_sequence(sequence: Any, *, axis: int, new_axis: int = 0, tensors: Tensors) -> list[Any]:
    if not _sequence(sequence):
        raise InputError("its sequence is empty")
    return [tensors.stack(sequence, axis) if new_axis else tensors.concat(sequence, axis)]


@driver("Identity")
def identity(value: Any) -> list[Any]:
    return [value]


@driver("Optional")
def optional(element: Any = None, *, type: onnx.TypeProto | None = None) -> list[Any]:
    return [element]


@driver("OptionalHasElement")
def optional_has_element(optional: Any = None) -> list[Any]:
    return [np.array(optional is not None)]


@driver("OptionalGetElement")
def optional_get_element(optional: Any) -> list[Any]:
    if optional is None:
        raise InputError("its input is empty")
    return [optional]


def _tensor(value: Any) -> Any:
    if not isinstance(value, np.ndarray | Array):
        raise ModelError("it needs a tensor, but is given a sequence or an empty optional")
    return value


def _sequence(value: Any) -> list[Any]:
    if not isinstance(value, list):
        raise ModelError("it needs a sequence, but is given a tensor or an empty optional")
    return value


def _of_one_type(elements: list[Any]) -> list[Any]:
    if len(dtypes := {str(_tensor(x).dtype) for x in elements}) > 1:
        raise ModelError(f"a sequence cannot mix {' and '.join(sorted(dtypes))} tensors")
    return elements


def _number(value: Any, name: str) -> int:
    data = on_host(_tensor(value))
    if data.size != 1 or data.dtype.kind not in "biu":
        raise ModelError(f"{name} must be one integer or boolean, but is {data.dtype} of shape {data.shape}")
    return int(data.item())


def _place(sequence: Any, position: Any, extra: int = 0) -> int:
    place, length = _number(position, "the position"), len(_sequence(sequence))
    if not -length <= place < length + extra:
        raise InputError(f"position {place} is out of range for a sequence of {length}")
    return place + length if place < 0 else place
