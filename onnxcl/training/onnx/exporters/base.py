"""The questions that training asks of an exporter."""

from collections import defaultdict

import onnx

from onnxcl.training.onnx.dataflow import Dataflow
from onnxcl.training.onnx.initializers import untie
from onnxcl.training.onnx.roles import Survey
from onnxcl.training.source import Owner

MATRIX_PRODUCTS = ("MatMul", "Gemm", "Einsum")


class Exporter:
    """By itself, it stands for an exporter that leaves no hints."""

    def __init__(self, proto: onnx.ModelProto) -> None:
        self.proto = proto
        self.renamed: dict[str, set[Owner]] = {}  # by the file's name. A merged tensor has several

    def restore(self) -> None:
        """Undo, as far as the file allows, what the export did to the model."""
        untie(self.proto.graph)

    def amend(self, flow: Dataflow, found: Survey) -> None:
        """Correct the roles that the graph suggests, and note what the export has lost."""

    def hold_gradients(self, training: onnx.ModelProto) -> None:
        """Stop the gradients where the original model does."""


def scope_of(node: onnx.NodeProto) -> str:
    """The path of the layer that a node came from, for exporters that put it in the name."""
    return str(node.name.rpartition("/")[0])


def by_scope(flow: Dataflow) -> dict[str, list[onnx.NodeProto]]:
    """The nodes that compute with the data, by their scope."""
    scopes = defaultdict[str, list[onnx.NodeProto]](list)
    for node in flow.nodes:
        if node.output[0] in flow.varying:
            scopes[scope_of(node)].append(node)
    return dict(scopes)
