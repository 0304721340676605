"""A TensorFlow Lite graph becomes an ONNX model, through tf2onnx and the handlers."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any
from unittest import mock

import onnx
import tensorflow as tf
from onnx import helper, numpy_helper
from tf2onnx import graph as tf2onnx_graph
from tf2onnx import tf_utils, tfonnx, utils

from onnxcl.converters.corrections.trusted import TRUSTED
from onnxcl.converters.graphs.tracing import unique
from onnxcl.converters.lite.graph import COPY, Graph, Operator, Tensor
from onnxcl.converters.lite.handlers import HANDLERS
from onnxcl.converters.lite.operators import SWEPT
from onnxcl.converters.lite.stages import node_of
from onnxcl.converters.translation import failures_named, finish, process
from onnxcl.errors import ConversionError, listing


def refuse_unknown_operators(graph: Graph) -> None:
    known = {*HANDLERS, *TRUSTED, *(f"TFL_{kind}" for kind in (*SWEPT, COPY, "DENSIFY"))}
    unknown: dict[str, str] = {}
    for operator in graph.all_operators():
        if (operator.kind.removeprefix("Flex") if operator.is_flex else f"TFL_{operator.kind}") not in known:
            unknown.setdefault(
                operator.kind, f"the custom operator {operator}" if operator.is_custom else str(operator)
            )
    if unknown:
        raise ConversionError(
            f"There is no ONNX translation for {listing(unknown.values())}.\nConvert the model that the file was made "
            "or compiled from, or rewrite that part with other operations."
        )


def translate_lite(graph: Graph, inputs: Sequence[str], outputs: Sequence[str], *, optimize: bool) -> onnx.ModelProto:
    builder = _Builder({*inputs, *outputs})
    with failures_named(lambda name: str(builder.operators.get(name, f"at '{name}'"))):
        graphs = builder.build(graph, inputs, outputs), builder.subgraphs
        # A path is what makes tf2onnx map TFLite's operators.
        with mock.patch.object(tfonnx, "graphs_from_tflite", return_value=graphs):
            mapped = process(None, {x: x for x in inputs}, {x: x for x in outputs}, (), tflite_path="")
        return finish(mapped, {}, optimize)


class _Builder:
    """Of tf2onnx's graphs, in which no two tensors share a name."""

    def __init__(self, taken: set[str]) -> None:
        self._taken = taken
        self.subgraphs: list[Any] = []  # each before its caller
        self.operators: dict[object, Operator] = {}  # by the name of the node

    def build(self, graph: Graph, inputs: Sequence[str] = (), outputs: Sequence[str] = ()) -> Any:
        """Only the main graph is given names."""
        names: dict[Tensor, str] = {}
        nodes, shapes, dtypes = [], {}, {}

        def define(tensor: Tensor, name: str | None = None) -> str:
            names[tensor] = name = name or unique(tensor.name or f"tensor_{len(self._taken)}", self._taken)
            shapes[name] = None if tensor.shape is None else list(tensor.shape)
            dtypes[name] = 0 if tensor.dtype is None else helper.np_dtype_to_tensor_dtype(tensor.dtype)
            return name

        def read(tensor: Tensor | None) -> str:
            if tensor is not None and tensor not in names and tensor.value is not None:
                name = define(tensor)
                nodes.append(
                    helper.make_node("Const", [], [name], name, value=numpy_helper.from_array(tensor.value, name))
                )
            return "" if tensor is None else names[tensor]

        fed = [define(x, name) for x, name in zip_longest(graph.inputs, inputs)]
        nodes += [helper.make_node("Placeholder", [], [name], name) for name in fed]
        for operator in graph.operators:
            operands = [read(x) for x in operator.inputs]
            while operands and not operands[-1]:
                operands.pop()
            results = [define(x) for x in operator.outputs]
            kind, attributes = self._node(operator)
            nodes.append(utils.make_onnx_node_with_attr(kind, operands, results, results[0], **attributes))
            self.operators[results[0]] = operator
        # An output may be an input, a constant or another output.
        given: list[str] = []
        for tensor, name in zip_longest(graph.outputs, outputs):
            source = read(tensor)
            if name or source in (*fed, *given) or tensor.value is not None:
                name = define(Tensor(tensor.name, tensor.dtype, tensor.shape), name)
                nodes.append(helper.make_node("Identity", [source], [name], name))
            given.append(name or source)
        name = unique("subgraph", self._taken)
        return tf2onnx_graph.Graph(
            nodes, shapes, dtypes, input_names=fed, output_names=given, is_subgraph=not outputs, graph_name=name
        )

    def _node(self, operator: Operator) -> tuple[str, dict[str, Any]]:
        """Its type and attributes."""
        if operator.is_flex:
            node = node_of(operator)
            dtypes = [tf.variant if x.dtype is None else tf.as_dtype(x.dtype) for x in operator.operands]
            shapes = [x.sizes for x in operator.operands]
            return node.op, tf_utils.read_tf_node_def_attrs(node, dtypes, shapes)[0]
        attributes = dict(operator.options)
        for key, option in attributes.items():
            if isinstance(option, Graph):
                self.subgraphs.append(body := self.build(option))
                attributes[key] = body.graph_name
        is_lite = operator.is_custom or operator.kind.isupper()  # and not respelt as one of TensorFlow's
        return f"TFL_{operator.kind}" if is_lite else operator.kind, attributes
