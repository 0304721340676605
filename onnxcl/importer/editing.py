"""Small helpers for reading and editing ONNX's protos in place."""

from collections.abc import Callable, Iterable, Iterator, MutableSequence
from itertools import count
from typing import Any, TypeVar

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxcl.graph.dtypes import Data
from onnxcl.importer.protos import graphs_of

Item = TypeVar("Item")


class NodeBuilder:
    """Collects new nodes, and names their results. A prefix that starts with NUL cannot clash with a file's names."""

    def __init__(self, prefix: str) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self._names = (f"{prefix} {n}" for n in count())

    def name(self) -> str:
        return next(self._names)

    def add(self, op: str, *inputs: str, result: str = "", **attributes: Any) -> str:
        self.nodes.append(helper.make_node(op, inputs, [result or self.name()], **attributes))
        return str(self.nodes[-1].output[0])

    def constant(self, value: np.generic | Data) -> str:
        return self.add("Constant", value=numpy_helper.from_array(np.asarray(value)))


def attribute(node: onnx.NodeProto, name: str, default: Any = 0) -> Any:
    return next((helper.get_attribute_value(item) for item in node.attribute if item.name == name), default)


def set_attribute(node: onnx.NodeProto, name: str, value: int) -> None:
    remove(node.attribute, lambda item: item.name == name)
    node.attribute.append(helper.make_attribute(name, value))


def nested(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """The nodes, each after those of its subgraphs."""
    for node in nodes:
        for body in graphs_of(node.attribute):
            yield from nested(body.node)
        yield node


def remove(items: MutableSequence[Item], is_unwanted: Callable[[Item], object]) -> None:
    """Delete items from a repeated field of a proto, without copying those that stay."""
    for number in reversed(range(len(items))):
        if is_unwanted(items[number]):
            del items[number]


def constant_value(node: onnx.NodeProto) -> onnx.TensorProto | None:
    """The tensor that a Constant node holds. None for any other node."""
    return node.attribute[0].t if node.op_type == "Constant" and node.attribute[0].name == "value" else None
