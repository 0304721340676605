"""TensorFlow Lite's WHILE."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import TensorProto
from tf2onnx import utils
from tf2onnx.onnx_opset.controlflow import inline_subgraph
from tf2onnx.tf_loader import find_function

from onnxcl.converters.handlers.values import Value, concatenate, translates
from onnxcl.converters.lite.loops import NO_ARRAY


@translates("TFL_WHILE")
def while_loop(
    *initial: Value, cond_subgraph_index: str, body_subgraph_index: str, counters: Sequence[int]
) -> list[Value]:
    """For a variable that has one of `counters`, the body returns a row: see `find_arrays` in lite/loops.py."""
    outer, scope = initial[0].graph, initial[0].scope
    condition, body = find_function(cond_subgraph_index), find_function(body_subgraph_index)
    condition.parent_graph = body.parent_graph = outer
    arrays = [place for place, counter in enumerate(counters) if counter != NO_ARRAY]
    others = [place for place in range(len(initial)) if place not in arrays]
    carried = [place for place in others if not _is_passed_on(body, place)]

    def condition_in(graph: Any, variables: Sequence[str]) -> Value:
        binding = {condition.input_names[place]: variables[place] for place in others}
        (name,) = inline_subgraph(graph, condition, utils.make_name(f"{scope}/condition"), binding)
        return Value(graph, name, scope) if graph.get_shape(name) == [] else Value(graph, name, scope).reshape()

    starts, continues = condition_in(outer, [x.name for x in initial]), condition_in(body, body.outputs)
    variables, results = list(body.inputs), [body.outputs[place] for place in carried + arrays]
    for place in set(range(len(initial))) - set(carried):
        variables[place].type = "Identity"
        body.replace_inputs(variables[place], [initial[place].name])
    body.inputs = []
    body.add_graph_input(utils.make_name("iteration"), TensorProto.INT64, [])
    body.add_graph_input(utils.make_name("condition"), TensorProto.BOOL, [])
    body.inputs += [variables[place] for place in carried]
    body.outputs = [continues.name, *results]

    shapes = [body.get_shape(variables[place].output[0]) for place in carried]
    shapes += [[-1, *body.get_shape(row)] for row in results[len(carried) :]]
    loop = outer.make_node(
        "Loop",
        [starts.constant(np.iinfo(np.int64).max).name, starts.name, *(initial[place].name for place in carried)],
        output_count=len(results),
        op_name_scope=scope,
        shapes=shapes,
        dtypes=[body.get_dtype(name) for name in results],
        branches={"body": body},
    )
    final = {place: Value(outer, name, scope) for place, name in zip(carried + arrays, loop.output, strict=True)}
    for place in arrays:
        final[place] = _with_rows(initial[place], final[place], initial[counters[place]])
    return [final.get(place, x) for place, x in enumerate(initial)]


def _is_passed_on(body: Any, place: int) -> bool:
    """The body can read what never changes from outside, which saves a copy."""
    result = body.get_node_by_output(body.outputs[place])
    while result.type == "Identity":
        result = result.inputs[0]
    return result is body.inputs[place]


def _with_rows(array: Value, rows: Value, start: Value) -> Value:
    """The loop may begin after the first row, and end before the last."""
    count, first = rows.size(0), start.cast(np.int64).reshape(1)
    rows = rows.reshape(count, array.sizes(1))  # without an iteration, ONNX leaves their shape open
    return concatenate([array.part(0, first), rows, array.part(first + count, array.size(0))])
