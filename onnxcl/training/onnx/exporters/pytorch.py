"""What is common to the files of PyTorch's two exporters."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxcl.graph.dtypes import Data
from onnxcl.importer.editing import NodeBuilder, remove
from onnxcl.importer.model import weights_of
from onnxcl.metadata import STOP_GRADIENT
from onnxcl.training.onnx.dataflow import FLOATS, Dataflow
from onnxcl.training.onnx.exporters.base import Exporter
from onnxcl.training.onnx.initializers import untie
from onnxcl.training.onnx.roles import is_uniform
from onnxcl.training.source import Owner

TORCH_EXPORT = "torch.onnx.export(module.train(), inputs, path, optimize=False)"


class Torch(Exporter, ABC):
    """Gives the file back the module's own tensors, under their names in the `state_dict`."""

    def __init__(self, proto: onnx.ModelProto) -> None:
        super().__init__(proto)
        self._stored = {tensor.name: tensor for tensor in proto.graph.initializer}
        # An optimiser merges equal tensors without a trace, and leaves no such nodes.
        self._is_optimised = all(node.op_type not in ("Constant", "Identity") for node in proto.graph.node)
        self._merged: list[str] = []  # tensors that may stand for several

    @abstractmethod
    def _owner(self, node: onnx.NodeProto, position: int, written: str) -> Owner | None:
        """The module's tensor behind a node's input, which is an initializer. The file calls that input `written`."""

    @abstractmethod
    def _padding_row(self, flow: Dataflow, lookup: onnx.NodeProto) -> int | None:
        """The row of an embedding's table that gets no gradient."""

    def restore(self) -> None:
        graph = self.proto.graph
        as_written = [(node, list(node.input)) for node in graph.node]
        views: dict[str, onnx.NodeProto] = {}
        untie(graph)
        stored = {tensor.name: tensor for tensor in graph.initializer}
        for node, written in as_written:
            for position, name in enumerate(node.input):
                if name not in stored or stored[name].data_type not in FLOATS:
                    continue
                owner = self._owner(node, position, written[position])
                if owner is None or owner.name == name:
                    continue
                if owner.name not in stored:
                    graph.initializer.append(numpy_helper.from_array(owner.undo(weights_of(stored[name])), owner.name))
                    stored[owner.name] = graph.initializer[-1]
                self.renamed.setdefault(name, set()).add(owner)
                node.input[position] = owner.name
                if owner.undo is not np.asarray:
                    node.input[position] = view = f"{owner.name} as {name}"
                    if view not in views:
                        views[view] = _view(graph, owner, view, stored[name])
        remove(graph.node, lambda node: node.op_type == "Identity" and node.output[0] in stored)
        for node in views.values():
            graph.node.insert(0, node)

    def hold_gradients(self, training: onnx.ModelProto) -> None:
        flow = Dataflow(training)
        for node in training.graph.node[:]:
            is_lookup = node.op_type == "Gather" and node.input[0] in flow.floats
            if is_lookup and (row := self._padding_row(flow, node)) is not None:
                is_padding = np.arange(flow.model.initializers[node.input[0]].dims[0])[:, None] == row
                training.graph.node.extend(_hold_rows(node, is_padding))

    def _tied_to(self, folded: str, candidates: Iterable[str]) -> Owner | None:
        """The embedding table, if any, of which `folded` is the transposed copy that a tied head was given."""
        shape = self._stored[folded].dims[::-1]
        for name in candidates:
            if len(shape) == 2 and self._stored[name].dims == shape:
                values = weights_of(self._stored[name])
                if np.array_equal(values.T, weights_of(self._stored[folded])) and not is_uniform(values):
                    return Owner(name, transposed)
        return None


def _hold_rows(lookup: onnx.NodeProto, is_held: Data) -> list[onnx.NodeProto]:
    """The nodes that take over a lookup's result, and pass no gradient to the rows of its table that are held."""
    result = lookup.output[0]
    builder = NodeBuilder(f"\0padding {result}")
    lookup.output[0] = rows = builder.name()
    stopped = builder.add("Identity", rows)
    builder.nodes[-1].metadata_props.add(key=STOP_GRADIENT, value="1")
    condition = builder.add("Gather", builder.constant(is_held), lookup.input[1])
    builder.add("Where", condition, stopped, rows, result=result)
    return builder.nodes


def transposed(values: Data) -> Data:
    return np.ascontiguousarray(values.T)


def _view(graph: onnx.GraphProto, owner: Owner, result: str, like: onnx.TensorProto) -> onnx.NodeProto:
    """The node that gives the module's tensor the file's layout: the inverse of `owner.undo`."""
    if owner.undo is transposed:
        return helper.make_node("Transpose", [owner.name], [result], perm=[1, 0])
    graph.initializer.append(numpy_helper.from_array(np.array(like.dims, np.int64), f"{result} shape"))
    return helper.make_node("Reshape", [owner.name, f"{result} shape"], [result])
