"""Giving each layer of an ONNX model its own initializers, in the main graph."""

from collections import Counter, defaultdict
from collections.abc import Hashable
from itertools import count

import onnx

from onnxcl.importer.editing import constant_value, nested, remove
from onnxcl.importer.model import weights_of
from onnxcl.importer.protos import graphs_of
from onnxcl.training.onnx.dataflow import FLOATS
from onnxcl.training.onnx.roles import LEARNT, is_uniform


def hoist(graph: onnx.GraphProto) -> None:
    """Move every tensor that may be trained into the main graph's initializers, since only those can change.

    Some exporters, such as PaddlePaddle's, write no initializers, and hold every weight in a Constant node.
    """
    statistics = {name for node in graph.node if node.op_type == "BatchNormalization" for name in node.input[3:]}
    has_initializers = bool(graph.initializer)  # then its Constant nodes really are constants
    for number, node in reversed(list(enumerate(graph.node))):
        tensor = constant_value(node)
        if tensor is not None and (not has_initializers or node.output[0] in statistics):
            graph.initializer.append(tensor)
            graph.initializer[-1].name = node.output[0]
            del graph.node[number]
    bodies = [body for node in nested(graph.node) for body in graphs_of(node.attribute)]
    names = Counter(x.name for each in (graph, *bodies) for x in (*each.initializer, *each.input))
    names.update(name for node in nested(graph.node) for name in node.output)

    def can_move(tensor: onnx.TensorProto) -> bool:
        return tensor.data_type in FLOATS and names[tensor.name] == 1

    for body in bodies:
        graph.initializer.extend(filter(can_move, body.initializer))
        remove(body.initializer, can_move)


def untie(graph: onnx.GraphProto) -> None:
    """Exporters merge equal tensors, such as a fresh network's zero biases. Give each layer its own again.

    A layer that is used twice is recognised by its kernel: kernels are random, so only shared ones are equal.
    """
    initializers = {tensor.name: tensor for tensor in graph.initializer}
    fresh = {name for name, tensor in initializers.items() if _is_fresh(tensor)}
    kernels = {name for name, tensor in initializers.items() if len(tensor.dims) > 1} - fresh
    taken = {*initializers, *(name for node in graph.node for name in node.output)}
    originals: dict[str, str] = {}  # the initializer that an Identity node's result stands for
    products: dict[str, Hashable] = {}  # for the result of a node with a kernel, what identifies that node
    readers = Counter[tuple[str, str]]()
    copies = defaultdict[str, dict[Hashable, str]](dict)  # for a fresh tensor, the name that each use gets

    def add_copy(name: str) -> str:
        copy = next(f"{name}.{n}" for n in count(1) if f"{name}.{n}" not in taken)
        taken.add(copy)
        graph.initializer.append(initializers[name])
        graph.initializer[-1].name = copy
        return copy

    for number, node in enumerate(graph.node):
        node.input[:] = [originals.get(name, name) for name in node.input]
        if node.op_type == "Identity" and node.input[0] in initializers:
            originals[node.output[0]] = node.input[0]
            continue
        its_kernels = [name for name in node.input if name in kernels]
        if node.op_type in LEARNT and its_kernels:
            products[node.output[0]] = (node.op_type, str(node.attribute), *its_kernels)
        # A node belongs to the layer of the product that it makes or reads. Any other is a layer by itself.
        layer: Hashable = number
        if product := next((name for name in (*node.output, *node.input) if name in products), None):
            readers[product, node.op_type] += 1  # two norms of one product are two layers
            layer = products[product], readers[product, node.op_type]
        for position, name in enumerate(node.input):
            if name in fresh:
                use = (layer, node.op_type, position)
                if use not in copies[name]:
                    copies[name][use] = add_copy(name) if copies[name] else name
                node.input[position] = copies[name][use]


def _is_fresh(tensor: onnx.TensorProto) -> bool:
    """Whether it is an array with one value throughout, as an untrained bias or gain is."""
    is_array = tensor.data_type == onnx.TensorProto.FLOAT and tensor.dims and all(tensor.dims)
    return bool(is_array and is_uniform(weights_of(tensor)))
