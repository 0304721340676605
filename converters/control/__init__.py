"""Loops, branches and TensorArrays become ONNX's Loop and If, before any other operation is translated.

tf2onnx translates each function once, apart from its caller, and guesses the rest: that write i to a TensorArray comes
in turn i, or that a loop with an LSTM's gates in it is an LSTM. Here the model is followed from its inputs instead.
Every call copies its function's operations into the right subgraph, where the handlers find them later.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import tensorflow as tf
from tf2onnx import tfonnx
from tf2onnx.graph import Graph

from onnxcl.converters.control.calls import Call
from onnxcl.converters.control.complex_parts import joined
from onnxcl.converters.control.frames import has_frames
from onnxcl.converters.control.functions import BRANCHES, CALLS, LOOPS, Function
from onnxcl.converters.control.loops import translate_loop
from onnxcl.converters.control.subgraphs import copied, listed
from onnxcl.converters.handlers.values import Value


@contextlib.contextmanager
def with_control_flow(opset: int) -> Iterator[None]:
    read_plain = tfonnx.graphs_from_tf

    def read(source: Any, inputs: Sequence[str], outputs: Sequence[str], *options: Any) -> Any:
        if not has_frames(source) and all(map(_is_plain, source.get_operations())):
            return read_plain(source, inputs, outputs, *options)
        function = Function(source, *(list(map(source.get_tensor_by_name, names)) for names in (inputs, outputs)))
        graph = Graph([], {}, {}, opset=opset, input_names=[])
        for name, tensor in zip(inputs, function.inputs, strict=True):
            graph.add_graph_input(name, function.dtypes[tensor.name], listed(tensor.shape))
        arguments = {position: Value(graph, name, name) for position, name in enumerate(inputs)}
        results = Call(function, graph, arguments, translate_loop, names_taken=outputs).values(function.outputs)
        graph.outputs = [copied(joined(x), name=name).name for x, name in zip(results, outputs, strict=True)]
        graph.delete_unused_nodes(graph.outputs)
        return graph, []

    with mock.patch.object(tfonnx, "graphs_from_tf", read):
        yield


def _is_plain(operation: Any) -> bool:
    return operation.type not in (*LOOPS, *BRANCHES, *CALLS) and all(x.dtype != tf.variant for x in operation.outputs)
