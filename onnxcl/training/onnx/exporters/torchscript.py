"""Files from `torch.onnx.export(dynamo=False)`."""

import re

import numpy as np
import onnx

from onnxcl.errors import abridged
from onnxcl.graph.dtypes import Data
from onnxcl.importer.editing import attribute
from onnxcl.importer.model import weights_of
from onnxcl.training.onnx.dataflow import Dataflow
from onnxcl.training.onnx.exporters.base import MATRIX_PRODUCTS, by_scope, scope_of
from onnxcl.training.onnx.exporters.pytorch import TORCH_EXPORT, Torch
from onnxcl.training.onnx.roles import Damage, Role, Survey, is_sparse, is_uniform, is_vector
from onnxcl.training.source import Owner


class TorchScript(Torch):
    """Parameters and buffers keep their names, but nothing tells the two apart. What was folded has a number."""

    _NUMBERED = re.compile(r"onnx::\w+(\.\d+)?|\d+|_v_\d+")
    _OF_A_LAYER = re.compile(r"(.*\.)?(\w+_proj_)?(weight|bias)(_(ih|hh|hr)\w*|_orig|_k|_v)?")
    _OF_A_NORM = re.compile(r"(.*\.)?(gamma|beta|gain|scale|shift)")
    _REMEDY = (
        f"Export it with {TORCH_EXPORT}, or with dynamo=False, do_constant_folding=False and "
        "training=torch.onnx.TrainingMode.TRAINING."
    )

    def __init__(self, proto: onnx.ModelProto) -> None:
        super().__init__(proto)
        self._named = list(filter(self._is_named, self._stored))

    def _is_named(self, name: str) -> bool:
        return not self._NUMBERED.fullmatch(name) and not re.search(r"^/|Constant|^val_\d", name)

    def _owner(self, node: onnx.NodeProto, position: int, written: str) -> Owner | None:
        if self._is_optimised:
            return self._tied_to(written, self._named) if self._NUMBERED.fullmatch(written) else None
        if self._is_named(written):  # of equal tensors, all but the first are Identity nodes under their own names
            return Owner(written)
        if written in self._stored:
            return self._tied_to(written, self._named)
        first = node.input[position]  # of the equal tensors
        if first in self._stored and not is_uniform(weights_of(self._stored[first])):
            self._merged.append(first)
        return None

    def amend(self, flow: Dataflow, found: Survey) -> None:
        folded, scopes = [], by_scope(flow)
        for name, role in found.roles.items():
            values, readers = flow.model.initializer(name), flow.readers[name]
            if self._is_named(name):
                found.roles[name] = self._role_of_named(flow, name, values, role)
            elif not self._NUMBERED.fullmatch(name):
                found.roles[name] = role if values.size > 1 else Role.LITERAL
            else:
                found.aliases[name] = [_module_path(node, name) for node in readers]
                if any(node.op_type in ("Conv", "ConvTranspose") for node in readers):
                    folded.append(name)
                elif role == Role.WEIGHT and values.ndim == 2 and is_sparse(values):  # a kernel times its mask
                    found.roles[name] = Role.OPEN
                    found.patterned.add(name)
                elif role == Role.WEIGHT and all(_is_outside_linear(flow, node, scopes) for node in readers):
                    found.roles[name] = Role.OPEN
        if folded:
            found.damage.append(Damage(f"batch norm has been folded into {abridged(folded)}", self._REMEDY, folded))
        if merged := [name for name in dict.fromkeys(self._merged) if found.roles.get(name) == Role.WEIGHT]:
            what = f"{abridged(merged)} may stand for one layer that is used twice, or for two that are equal"
            found.damage.append(Damage(what, self._REMEDY, merged))

    def _role_of_named(self, flow: Dataflow, name: str, values: Data, role: Role) -> Role:
        module, _, leaf = name.rpartition(".")
        if role == Role.BUFFER or leaf.startswith("running_") or not _is_computed_with(flow, name):
            return Role.BUFFER
        # A batch norm that is spelled out is usually a frozen one, whose weight and bias are buffers.
        is_spelled_out = any(x.op_type != "BatchNormalization" for x in flow.readers[f"{module}.running_var"])
        if self._OF_A_LAYER.fullmatch(name) and not is_spelled_out and (role == Role.WEIGHT or is_vector(values)):
            return Role.WEIGHT
        return role if role == Role.WEIGHT and self._OF_A_NORM.fullmatch(name) else Role.OPEN

    def _padding_row(self, flow: Dataflow, lookup: onnx.NodeProto) -> int | None:
        """All that is left of `padding_idx` is the one row of zeros that nn.Embedding gives it."""
        table = flow.model.initializer(lookup.input[0])
        if attribute(lookup, "axis") or table.ndim != 2 or min(table.shape) < 2:
            return None
        zero_rows = np.flatnonzero(~table.any(axis=1))
        return int(zero_rows[0]) if len(zero_rows) == 1 else None


def _is_outside_linear(flow: Dataflow, node: onnx.NodeProto, scopes: dict[str, list[onnx.NodeProto]]) -> bool:
    """Whether it is a product in a module that is neither an nn.Linear nor an nn.MultiheadAttention."""
    if node.op_type not in MATRIX_PRODUCTS or not node.name.startswith("/"):  # old versions name no modules
        return False
    if any(name.endswith("bias") for other in (node, *flow.readers[node.output[0]]) for name in other.input):
        return False
    scope = scope_of(node)
    others = {other.op_type for other in scopes.get(scope, ()) if other is not node} - {"Cast", "Add"}
    has_children = any(other.startswith(f"{scope}/") for other in scopes)
    return has_children or bool(others and "Softmax" not in others)


def _is_computed_with(flow: Dataflow, name: str) -> bool:
    """Whether a gradient could reach it: not if it is only compared, or asked for its size."""
    return any(node.op_type not in ("Shape", "Equal", "Less", "Greater") for node in flow.readers[name])


def _module_path(node: onnx.NodeProto, tensor: str) -> str:
    """Such as "layer1.0.conv.weight", for the node "/layer1/layer1.0/conv/Conv"."""
    scopes = node.name.split("/")[1:-1]
    parts = [x for x, inner in zip(scopes, [*scopes[1:], ""], strict=False) if not inner.startswith(f"{x}.")]
    return ".".join([*parts, "bias" if node.op_type == "Conv" and tensor in node.input[2:] else "weight"])
