"""What the exporter of an ONNX file has left in it about the model that it came from."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxcl.errors import ModelError
from onnxcl.graph.dtypes import Data
from onnxcl.importer.model import weights_of
from onnxcl.metadata import STOP_GRADIENT
from onnxcl.training.onnx.flow import FLOATS, VIEWS, Flow, Steps, attribute, remove
from onnxcl.training.onnx.roles import Damage, Role, Survey, is_uniform
from onnxcl.training.onnx.weights import some, untie
from onnxcl.training.source import Owner

TORCH_EXPORT = "torch.onnx.export(module.train(), inputs, path, optimize=False)"
MATRIX_PRODUCTS = ("MatMul", "Gemm", "Einsum")


class Exporter:
    """One that leaves nothing."""

    def __init__(self, proto: onnx.ModelProto) -> None:
        self.proto = proto
        self.renamed: dict[str, set[Owner]] = {}  # by the file's name. A merged tensor has several

    def restore(self) -> None:
        """Undo, as far as the file allows, what the export did to the model."""
        untie(self.proto.graph)

    def amend(self, flow: Flow, found: Survey) -> None:
        """Add what it knows to what the graph shows."""

    def hold_gradients(self, training: onnx.ModelProto) -> None:
        """Stop them where the model that it came from does."""


class Tf2onnx(Exporter):
    """It names tensors and nodes after TensorFlow's operations, but does not say which variables were trainable."""

    _OF_A_LAYER = re.compile(
        r"/batchnorm/|FusedBatchNorm|(batch|layer|group|rms)_normalization|p_re_lu|/(query|key|value)/|_cell/"
        r"|/BiasAdd|/GatherV2|/embedding_lookup"
    )
    _CONSTANT = re.compile(r"/(x|y|Const(_\d+)?|(?i:matmul)(_\d+)?/[ab]|Conv2D/filter|GatherV2/params):0")
    # Any other number, such as Exp:0, may have been computed from a variable.
    _PLAIN_NUMBER = re.compile(r"^[^:]*$|/Cast(_\d+)?:0")
    _PLAIN_READER = re.compile(r"/(lambda|average|activation|rescaling|dense|conv\dd)(_\d+)?/|^functional\w*/\w+$")
    _DENSE = re.compile(r"dense|time_distributed|_cell/|/BiasAdd")
    _NOT_DENSE = re.compile(r"/lambda(_\d+)?/|/matmul(_\d+)?$")  # the latter is Python's @
    _ACTIVATION = re.compile(r"Add|Mul|Div|Pow|Neg|Exp|Erf|Tanh|Clip|.*([Ee]lu|Sigmoid|Swish|Soft\w+)")
    # Nodes and tensors. A layer norm has them too, but computes them from the data.
    _FOLDED_NORM = re.compile(r"/batchnorm/(mul_1|add_1|mul:0|sub:0)$|_fused_bn")

    def amend(self, flow: Flow, found: Survey) -> None:
        scopes = by_scope(flow)
        for scope in scopes:
            if f"{scope.removesuffix('/moments')}/batchnorm" in scopes and _averages_the_batch(flow, scopes[scope]):
                raise ModelError(
                    f"The batch norm {scope.removesuffix('/moments')!r} was exported with training=True, so the file "
                    "lacks the moving statistics that inference needs. Train the Keras model or the .keras file itself."
                )
        custom = {scope for scope, nodes in scopes.items() if scope and self._is_custom_product(flow, nodes)}
        for name, role in found.roles.items():
            is_number, readers = flow.model.initializer(name).size == 1, flow.readers[name]
            if "/" not in name:  # such as const_fold_opt__12
                found.aliases[name] = [node.name for node in readers]
            if self._CONSTANT.search(name):
                found.roles[name] = Role.LITERAL
            elif role == Role.WEIGHT and custom.issuperset(map(scope_of, readers)):
                found.roles[name] = Role.OPEN
            elif role == Role.LITERAL and is_number and "ReadVariableOp" in name:
                is_arithmetic = all(node.op_type in ("Add", "Sub", "Mul", "Div") for node in readers)
                found.roles[name] = Role.OPEN if is_arithmetic else Role.LITERAL
            elif role == Role.OPEN and name not in found.patterned:
                is_plain = self._PLAIN_NUMBER.search(name) or any(self._PLAIN_READER.search(x.name) for x in readers)
                if "ReadVariableOp" not in name and (name in found.on_input or (is_number and is_plain)):
                    found.roles[name] = Role.LITERAL
                elif any(map(self._OF_A_LAYER.search, found.aliases.get(name, [name]))):
                    found.roles[name] = Role.WEIGHT
        known_as = {name: [name, *(node.name for node in flow.readers[name])] for name in found.roles}
        if folded := [name for name, names in known_as.items() if any(map(self._FOLDED_NORM.search, names))]:
            what = f"batch norm has been folded into {some(folded)}"
            found.damage.append(Damage(what, "Train the Keras model or the .keras file itself.", folded))

    def _is_custom_product(self, flow: Flow, layer: list[onnx.NodeProto]) -> bool:
        """Whether it multiplies by a stored matrix, and is no Dense layer. That may have any name, and no bias."""
        products = [node for node in layer if node.op_type in MATRIX_PRODUCTS and flow.sources_of(node.input)]
        if any(self._NOT_DENSE.search(node.name) for node in products):
            return True
        if not products or any(self._DENSE.search(node.name) for node in layer):
            return False
        others = {node.op_type for node in layer}.difference(MATRIX_PRODUCTS, VIEWS)
        return not all(map(self._ACTIVATION.fullmatch, others))


def _averages_the_batch(flow: Flow, nodes: Iterable[onnx.NodeProto]) -> bool:
    means = [node for node in nodes if node.op_type == "ReduceMean"]
    axes = [flow.stored(node.input[1]) if node.input[1:] else attribute(node, "axes", None) for node in means]
    return any(x is not None and 0 in x for x in axes)


def scope_of(node: onnx.NodeProto) -> str:
    """The path of the layer that it came from, where nodes are named so."""
    return str(node.name.rpartition("/")[0])


def by_scope(flow: Flow) -> dict[str, list[onnx.NodeProto]]:
    """The nodes that compute with the data."""
    scopes = defaultdict[str, list[onnx.NodeProto]](list)
    for node in flow.nodes:
        if node.output[0] in flow.varying:
            scopes[scope_of(node)].append(node)
    return dict(scopes)


class Torch(Exporter, ABC):
    """Either of PyTorch's two. The file gets back the module's own tensors, under their names."""

    def __init__(self, proto: onnx.ModelProto) -> None:
        super().__init__(proto)
        self._stored = {tensor.name: tensor for tensor in proto.graph.initializer}
        # An optimiser merges equal tensors without a trace, and leaves no such nodes.
        self._is_optimised = all(node.op_type not in ("Constant", "Identity") for node in proto.graph.node)
        self._merged: list[str] = []  # tensors that may stand for several

    @abstractmethod
    def _owner(self, node: onnx.NodeProto, position: int, written: str) -> Owner | None:
        """Of an input that is an initializer, or a copy of one, and has the name `written` in the file."""

    @abstractmethod
    def _padding_row(self, flow: Flow, lookup: onnx.NodeProto) -> int | None:
        """The row of an embedding's table that gets no gradient."""

    def restore(self) -> None:
        graph, views = self.proto.graph, dict[str, onnx.NodeProto]()
        nodes = [(node, list(node.input)) for node in graph.node]
        untie(graph)
        stored = {tensor.name: tensor for tensor in graph.initializer}
        for node, written in nodes:
            for position, name in enumerate(node.input):
                if name not in stored or stored[name].data_type not in FLOATS:
                    continue
                if (owner := self._owner(node, position, written[position])) is None or owner.name == name:
                    continue
                if owner.name not in stored:
                    graph.initializer.append(numpy_helper.from_array(owner.undo(weights_of(stored[name])), owner.name))
                    stored[owner.name] = graph.initializer[-1]
                self.renamed.setdefault(name, set()).add(owner)
                node.input[position] = owner.name
                if owner.undo is not np.asarray:
                    node.input[position] = view = f"{owner.name} as {name}"
                    views[view] = views.get(view) or _view(graph, owner, view, stored[name])
        remove(graph.node, lambda node: node.op_type == "Identity" and node.output[0] in stored)
        for node in views.values():
            graph.node.insert(0, node)

    def hold_gradients(self, training: onnx.ModelProto) -> None:
        flow = Flow(training)
        for node in training.graph.node[:]:
            is_lookup = node.op_type == "Gather" and node.input[0] in flow.floats
            if is_lookup and (row := self._padding_row(flow, node)) is not None:
                result, steps = node.output[0], Steps(f"\0padding {node.output[0]}")
                node.output[0] = rows = steps.name()
                held = steps.add("Identity", rows)
                steps.nodes[-1].metadata_props.add(key=STOP_GRADIENT, value="1")
                is_padding = np.arange(flow.model.initializers[node.input[0]].dims[0])[:, None] == row
                chosen = steps.add("Gather", steps.constant(is_padding), node.input[1])
                steps.add("Where", chosen, held, rows, result=result)
                training.graph.node.extend(steps.nodes)

    def _tied_to(self, folded: str, candidates: Iterable[str]) -> Owner | None:
        """A head that shares the embedding's table has been given a transposed copy of it."""
        shape = self._stored[folded].dims[::-1]
        for name in (name for name in candidates if len(shape) == 2 and self._stored[name].dims == shape):
            values = weights_of(self._stored[name])
            if np.array_equal(values.T, weights_of(self._stored[folded])) and not is_uniform(values):
                return Owner(name, transposed)
        return None


def transposed(values: Data) -> Data:
    return np.ascontiguousarray(values.T)


def _view(graph: onnx.GraphProto, owner: Owner, result: str, like: onnx.TensorProto) -> onnx.NodeProto:
    """The node that does again what `owner.undo` undoes."""
    if owner.undo is transposed:
        return helper.make_node("Transpose", [owner.name], [result], perm=[1, 0])
    graph.initializer.append(numpy_helper.from_array(np.array(like.dims, np.int64), f"{result} shape"))
    return helper.make_node("Reshape", [owner.name, f"{result} shape"], [result])
