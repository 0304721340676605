"""Reading an ONNX model, and checking that it is one."""

from __future__ import annotations

import os
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import TypeAlias

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError

from onnxcl.errors import ModelError
from onnxcl.graph.dtypes import Data
from onnxcl.graph.graph import in_order

ModelSource: TypeAlias = str | os.PathLike[str] | bytes | onnx.ModelProto


class Model:
    """An ONNX model, indexed for lowering. A node is known by its place in `nodes`."""

    def __init__(self, source: ModelSource) -> None:
        self.proto = read_proto(source)
        if self.proto.functions:
            self.proto = onnx.inliner.inline_local_functions(self.proto)
        graph = self.proto.graph
        self.opsets = {"" if o.domain == "ai.onnx" else o.domain: o.version for o in self.proto.opset_import}
        self.opset = self.opsets.get("", 0)
        self.nodes = list(graph.node)
        self.initializers = {tensor.name: tensor for tensor in graph.initializer}
        self.inputs = [value for value in graph.input if value.name not in self.initializers]
        self.outputs = list(graph.output)
        self.reads = [_reads(node) for node in self.nodes]
        self.producers = {name: number for number, node in enumerate(self.nodes) for name in node.output if name}
        self._check()

    def name(self, number: int) -> str:
        """A node's name, or that of its first output."""
        return self.nodes[number].name or next(iter(self.nodes[number].output), "")

    def label(self, number: int) -> str:
        """How messages name a node."""
        return f"{repr(self.nodes[number].op_type)[1:-1]} node {self.name(number)!r}"

    @cached_property
    def inferred_outputs(self) -> list[onnx.ValueInfoProto]:
        """The outputs, with what shape inference adds to their declarations."""
        try:
            return list(onnx.shape_inference.infer_shapes(self.proto).graph.output)
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
            return self.outputs

    def initializer(self, name: str) -> Data:
        try:
            return onnx.numpy_helper.to_array(self.initializers[name])
        except (ValueError, TypeError, KeyError, OSError, onnx.checker.ValidationError) as error:
            raise ModelError(f"The weights {name!r} cannot be read: {error}. Export the model again.") from None

    def needed(self, names: Iterable[str], have: Iterable[str] = ()) -> list[int]:
        """The nodes that compute `names` from the values in `have`, each after those that it reads."""
        known = set(have)

        def producers(values: Iterable[str]) -> list[int]:
            return [self.producers[name] for name in values if name in self.producers and name not in known]

        return in_order(producers(names), lambda number: producers(self.reads[number]))

    def _check(self) -> None:
        if self.proto.graph.sparse_initializer:
            raise ModelError(
                "The model has sparse initializers, which onnxcl cannot read. Store them as dense tensors."
            )
        context = onnx.checker.C.CheckerContext()
        context.ir_version, context.opset_imports = self.proto.ir_version, self.opsets
        defined = {*self.initializers, *(value.name for value in self.inputs)}
        for number in self.needed(value.name for value in self.outputs):
            node = self.nodes[number]
            if missing := [name for name in self.reads[number] if name not in defined]:
                cause = "depends on the node itself" if missing[0] in self.producers else "nothing defines"
                raise ModelError(f"The model is invalid: {self.label(number)} reads {missing[0]!r}, which {cause}.")
            if twice := [name for name in node.output if name and (name in defined or self.producers[name] != number)]:
                raise ModelError(f"The model is invalid: {twice[0]!r} is defined twice.")
            defined.update(node.output)
            # onnxruntime has a few operators of its own in the standard domain, and a subgraph cannot be checked alone.
            # The checker also refuses deprecated versions, which exporters wrote and onnxruntime runs.
            key = (node.op_type, self.opset, node.domain)
            if onnx.defs.has(*key) and not onnx.defs.get_schema(*key).deprecated and not _subgraphs(node):
                try:
                    onnx.checker.check_node(node, context)
                except onnx.checker.ValidationError as error:
                    raise ModelError(f"{self.label(number)} is invalid: {str(error).splitlines()[0]}") from None
        if missing := [value.name for value in self.outputs if value.name not in defined]:
            raise ModelError(f"The model is invalid: nothing defines its output {missing[0]!r}.")


def read_proto(source: ModelSource) -> onnx.ModelProto:
    advice = "Pass an .onnx file, or make one with `onnxcl convert`."
    if isinstance(source, onnx.ModelProto):
        proto, what = source, "The ModelProto"
    elif isinstance(source, bytes | str | os.PathLike):
        what = "The data" if isinstance(source, bytes) else repr(os.fspath(source))
        try:
            proto = onnx.load_from_string(source) if isinstance(source, bytes) else onnx.load(source, "protobuf")
        except FileNotFoundError:
            raise ModelError(f"There is no file {what}. Check the path (the current folder is {Path.cwd()}).") from None
        except OSError as error:
            raise ModelError(f"{what} cannot be read: {error.strerror or error}. {advice}") from None
        except DecodeError:
            raise ModelError(f"{what} is not an ONNX model, or is cut short. {advice}") from None
        except (onnx.checker.ValidationError, ValueError) as error:
            raise ModelError(f"The weights of {what} cannot be read: {error} Keep their file beside it.") from None
    else:
        raise ModelError(
            f"A model is a path, bytes or a ModelProto, not a {type(source).__name__}. "
            "For a Keras model, pass onnxcl.convert(model)."
        )
    if not proto.graph.output or not proto.opset_import:
        raise ModelError(f"{what} is not an ONNX model: it has no graph with outputs and an opset. {advice}")
    return proto


def _subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [graph for item in node.attribute for graph in ([item.g] if item.HasField("g") else item.graphs)]


def _reads(node: onnx.NodeProto) -> list[str]:
    """A node's inputs, and the outer values that its subgraphs use."""
    names = [name for name in node.input if name]
    for graph in _subgraphs(node):
        own = {value.name for value in graph.input} | {tensor.name for tensor in graph.initializer}
        own |= {name for inner in graph.node for name in inner.output}
        used = [*(name for inner in graph.node for name in _reads(inner)), *(value.name for value in graph.output)]
        names += [name for name in used if name not in own]
    return list(dict.fromkeys(names))
