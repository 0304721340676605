"""Giving each layer of an ONNX model its own initializers, and choosing those that are trained."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Sequence
from fnmatch import fnmatchcase
from itertools import count

import onnx

from onnxcl.errors import InputError, ModelError, listing
from onnxcl.importer.model import weights_of
from onnxcl.importer.protos import graphs_of
from onnxcl.training.onnx.flow import FLOATS, nested, remove
from onnxcl.training.onnx.roles import LEARNT, Role, Survey, is_uniform

_LISTED = 40


def hoist(graph: onnx.GraphProto) -> None:
    """Only the main graph's initializers can change, so make such of whatever may have to.

    Some exporters, such as PaddlePaddle's, write no initializers, and hold every weight in a Constant node.
    """
    statistics = {name for node in graph.node if node.op_type == "BatchNormalization" for name in node.input[3:]}
    has_initializers = bool(graph.initializer)  # then a Constant is what it says
    for number, node in reversed(list(enumerate(graph.node))):
        is_tensor = node.op_type == "Constant" and node.attribute[0].name == "value"
        if is_tensor and (not has_initializers or node.output[0] in statistics):
            graph.initializer.append(node.attribute[0].t)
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

    A layer that is used twice is told by its kernel, which is random, and so the same only if it is shared.
    """
    initializers = {tensor.name: tensor for tensor in graph.initializer}
    uniform = {name for name, tensor in initializers.items() if _is_fresh(tensor)}
    kernels = {name for name, tensor in initializers.items() if len(tensor.dims) > 1} - uniform
    taken = {*initializers, *(name for node in graph.node for name in node.output)}
    originals = {name: name for name in initializers}
    layers: dict[str, Hashable] = {}  # for the result of a node with a kernel, what that node is
    readers = Counter[tuple[str, str]]()
    owns = defaultdict[str, dict[Hashable, str]](dict)  # for a merged tensor, each layer's copy
    for number, node in enumerate(graph.node):
        node.input[:] = [originals.get(name, name) for name in node.input]
        if node.op_type == "Identity" and node.input[0] in initializers:
            originals[node.output[0]] = node.input[0]
            continue
        if node.op_type in LEARNT and (read := [name for name in node.input if name in kernels]):
            layers[node.output[0]] = (node.op_type, str(node.attribute), *read)
        layer: Hashable = number
        if result := next((name for name in (*node.output, *node.input) if name in layers), None):
            readers[result, node.op_type] += 1  # two norms of one result are two layers
            layer = layers[result], readers[result, node.op_type]
        for position, name in enumerate(node.input):
            if name not in uniform:
                continue
            if (role := (layer, node.op_type, position)) not in owns[name]:
                own = next(new for n in count(1) if (new := f"{name}.{n}") not in taken) if owns[name] else name
                if own != name:
                    graph.initializer.append(initializers[name])
                    graph.initializer[-1].name = own
                owns[name][role] = own
                taken.add(own)
            node.input[position] = owns[name][role]


def _is_fresh(tensor: onnx.TensorProto) -> bool:
    is_array = tensor.data_type == onnx.TensorProto.FLOAT and tensor.dims and all(tensor.dims)
    return bool(is_array and is_uniform(weights_of(tensor)))


def choose(found: Survey, trainable: Sequence[str], frozen: Sequence[str]) -> list[str]:
    """Raises an Error unless the file and the patterns settle it between them."""
    weights, undecided = ([name for name, r in found.roles.items() if r == role] for role in (Role.WEIGHT, Role.OPEN))
    # A mask or a buffer answers to its full name only, so that no wildcard takes it by accident.
    eligible = {*weights, *undecided} - found.patterned
    named = {name for pattern in trainable for name in _matches(found, pattern) if name in eligible or name == pattern}
    left_alone = {name for pattern in frozen for name in _matches(found, pattern)}
    is_whole_list = not named.isdisjoint(weights)
    chosen = (named if is_whole_list else named.union(weights)) - left_alone
    for damage in () if is_whole_list else found.damage:
        if not damage.tensors or not left_alone.issuperset(damage.tensors):
            raise ModelError(
                f"The file would not train as the model that it came from: {damage.what}. {damage.remedy} To train "
                'it as it is, name what to train: trainable="head.*" or "*" (--trainable \'head.*\').'
            )
    for pattern in trainable:
        if named.isdisjoint(_matches(found, pattern)):
            raise _no_match(pattern, [*weights, *undecided])
    for pattern in frozen:
        if not _matches(found, pattern) and not any(_fits(name, pattern) for name in found.vanished):
            raise _no_match(pattern, [*weights, *undecided])
    if not trainable and (asked := [name for name in undecided if name not in left_alone]):
        raise InputError(
            f"The file does not say whether these tensors are weights or constants: {some(asked, _LISTED)}. Name those "
            "to train as well in trainable= (--trainable), or those to leave alone in frozen= (--freeze). Both take "
            "globs."
        )
    if not (weights or named):
        raise ModelError(
            "The model has no float32 weights to train. Export it again, unquantised and in float32, or give their "
            "full names in trainable= (--trainable)."
        )
    return [name for name in found.roles if name in chosen]


def some(names: Collection[str], most: int = 3) -> str:
    shown = listing(list(names)[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


def _matches(found: Survey, pattern: str) -> list[str]:
    return [name for name in found.roles if any(_fits(x, pattern) for x in (name, *found.aliases.get(name, ())))]


def _fits(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)


def _no_match(pattern: str, names: Sequence[str]) -> InputError:
    return InputError(f"No weights match {pattern!r}. They have names such as {listing(names[:3])}.")
