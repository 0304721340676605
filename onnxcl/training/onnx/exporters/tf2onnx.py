"""Files from tf2onnx, and so from `onnxcl.convert`."""

import re
from collections.abc import Iterable

import onnx

from onnxcl.errors import ModelError, abridged
from onnxcl.importer.editing import attribute
from onnxcl.training.onnx.dataflow import VIEWS, Dataflow
from onnxcl.training.onnx.exporters.base import MATRIX_PRODUCTS, Exporter, by_scope, scope_of
from onnxcl.training.onnx.roles import Damage, Role, Survey

_REMEDY = "Train the Keras model or the .keras file itself."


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
    # Names of nodes and of tensors. A layer norm has such nodes too, but computes them from the data.
    _FOLDED_NORM = re.compile(r"/batchnorm/(mul_1|add_1|mul:0|sub:0)$|_fused_bn")

    def amend(self, flow: Dataflow, found: Survey) -> None:
        scopes = by_scope(flow)
        for scope, nodes in scopes.items():
            layer = scope.removesuffix("/moments")
            if f"{layer}/batchnorm" in scopes and _averages_the_batch(flow, nodes):
                raise ModelError(
                    f"The batch norm {layer!r} was exported with training=True, so the file lacks the moving "
                    f"statistics that inference needs. {_REMEDY}"
                )
        custom = {scope for scope, nodes in scopes.items() if scope and self._is_custom_product(flow, nodes)}
        folded = []
        for name in found.roles:
            readers = [node.name for node in flow.readers[name]]
            if "/" not in name:  # such as const_fold_opt__12
                found.aliases[name] = readers
            found.roles[name] = self._role(flow, found, name, custom)
            if any(map(self._FOLDED_NORM.search, [name, *readers])):
                folded.append(name)
        if folded:
            found.damage.append(Damage(f"batch norm has been folded into {abridged(folded)}", _REMEDY, folded))

    def _role(self, flow: Dataflow, found: Survey, name: str, custom_scopes: set[str]) -> Role:
        role, readers = found.roles[name], flow.readers[name]
        is_number, is_variable = flow.model.initializer(name).size == 1, "ReadVariableOp" in name
        if self._CONSTANT.search(name):
            return Role.LITERAL
        if role == Role.WEIGHT and custom_scopes.issuperset(map(scope_of, readers)):
            return Role.OPEN
        if role == Role.LITERAL and is_number and is_variable:
            is_arithmetic = all(node.op_type in ("Add", "Sub", "Mul", "Div") for node in readers)
            return Role.OPEN if is_arithmetic else Role.LITERAL
        if role == Role.OPEN and name not in found.patterned:
            is_plain = self._PLAIN_NUMBER.search(name) or any(self._PLAIN_READER.search(x.name) for x in readers)
            if not is_variable and (name in found.on_input or (is_number and is_plain)):
                return Role.LITERAL
            if any(map(self._OF_A_LAYER.search, found.aliases.get(name, [name]))):
                return Role.WEIGHT
        return role

    def _is_custom_product(self, flow: Dataflow, layer: list[onnx.NodeProto]) -> bool:
        """Whether a layer multiplies by a stored matrix but is no Dense layer, which may have any name and no bias."""
        products = [node for node in layer if node.op_type in MATRIX_PRODUCTS and flow.sources_of(node.input)]
        if any(self._NOT_DENSE.search(node.name) for node in products):
            return True
        if not products or any(self._DENSE.search(node.name) for node in layer):
            return False
        others = {node.op_type for node in layer}.difference(MATRIX_PRODUCTS, VIEWS)
        return not all(map(self._ACTIVATION.fullmatch, others))


def _averages_the_batch(flow: Dataflow, nodes: Iterable[onnx.NodeProto]) -> bool:
    means = [node for node in nodes if node.op_type == "ReduceMean"]
    axes = [flow.stored(node.input[1]) if node.input[1:] else attribute(node, "axes", None) for node in means]
    return any(x is not None and 0 in x for x in axes)
