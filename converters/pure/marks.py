"""A trace's gradient tapes, carried through the export as marks: nodes that copy a value, and whose names say why."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import onnx
import tensorflow as tf
from onnx import helper

from onnxcl.converters.pure.tapes import Derivative
from onnxcl.converters.pure.unbinding import MARK

_DOMAIN = "onnxcl"
_NAME = re.compile(rf"{MARK}(\d+)/(source|stop|gradient)_(\d+)/[\d/]+")


def target_name(tape: int) -> str:
    return f"{MARK}{tape}/target"


def gradient_name(tape: int, source: int) -> str:
    return f"{MARK}{tape}/gradient_{source}"


def insert_marks(graph: Any, derivatives: Sequence[Derivative]) -> None:
    """Into the trace's GraphDef, before its calls are inlined."""
    nodes = {node.name: node for node in graph.node}
    marks: dict[tuple[str, str], str] = {}

    def insert(stem: str, operation: Any, position: int) -> None:
        inputs = nodes[operation.name].input
        if (key := (stem, inputs[position])) not in marks:
            mark = graph.node.add(name=f"{stem}/{len(marks)}", op="Identity", input=[inputs[position]])
            mark.attr["T"].type = operation.inputs[position].dtype.as_datatype_enum
            marks[key] = mark.name
        inputs[position] = marks[key]

    for tape, derivative in enumerate(derivatives):
        for operation, position, source in derivative.entries:
            insert(f"{MARK}{tape}/{'stop_0' if source is None else f'source_{source}'}", operation, position)
        for source, result in enumerate(derivative.results):
            insert(gradient_name(tape, source), result.op, 0)


def protect_marks(graph: Any, unknown: Any) -> None:
    """As a Print that also reads the placeholder `unknown`, a mark is neither folded nor seen through."""
    for node in graph.node:
        if _NAME.fullmatch(node.name) and node.attr["T"].type != tf.resource:
            node.op = "Print"
            node.input.append(unknown.name)
            node.attr["U"].list.type.append(unknown.attr["dtype"].type)


def translate_mark(graph: Any, node: Any) -> None:
    """A handler for Print. A sum of one term is a copy that no other handler takes for one."""
    graph.replace_inputs(node, node.input[:1])
    node.attr.clear()
    node.type = "Sum" if _NAME.fullmatch(node.name) else "Identity"


def with_gradients(model: onnx.ModelProto, deferred: bool) -> onnx.ModelProto:
    """A copy in which the marks do their work. Each gradient is also there under its `gradient_name`.

    A variable that changes while a tape records has a mark for each of its values, and their gradients are added.
    """
    result = onnx.ModelProto()
    result.CopyFrom(model)
    graph = result.graph
    outputs = [value for value in graph.output if not value.name.startswith(MARK)]
    del graph.output[:]
    graph.output.extend(outputs)
    marks = [(node, found) for node in graph.node if (found := _NAME.fullmatch(node.name))]
    watched = defaultdict[int, list[str]](list)
    parts = defaultdict[str, list[str]](list)
    for number, (node, found) in enumerate(marks):
        tape, role, name = int(found[1]), found[2], gradient_name(int(found[1]), int(found[3]))
        if role == "gradient":
            node.input[0] = name
            continue
        node.CopyFrom(
            helper.make_node("Watch", node.input, node.output, node.name, None, _DOMAIN, tape=tape, number=number)
        )
        if role == "source":
            watched[tape].append(node.output[0])
            parts[name].append(f"{node.output[0]}/gradient")
    for tape, names in watched.items():
        inputs, results = [target_name(tape), *names], [f"{name}/gradient" for name in names]
        settings: dict[str, Any] = {"tape": tape, "deferred": int(deferred)}
        graph.node.append(helper.make_node("TapeGradient", inputs, results, f"tape {tape}", None, _DOMAIN, **settings))
    graph.node.extend(helper.make_node("Sum", terms, [name], name) for name, terms in parts.items())
    if marks:
        result.opset_import.append(helper.make_opsetid(_DOMAIN, 1))
    return result
