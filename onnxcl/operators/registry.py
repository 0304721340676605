"""The table of lowerings, and the call that hands one an ONNX node's inputs and attributes."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import onnx

from onnxcl.errors import ModelError, UnsupportedError
from onnxcl.graph.tensor import Tensor

OLDEST_OPSET = 7
Function = TypeVar("Function", bound=Callable[..., Tensor | Sequence[Tensor]])


@dataclass(frozen=True)
class Lowering:
    function: Callable[..., Tensor | Sequence[Tensor]]
    since: int
    signature: inspect.Signature

    def __call__(self, node: onnx.NodeProto, inputs: Sequence[Tensor | None], opset: int) -> Sequence[Tensor]:
        attributes = {attribute.name: _attribute_value(attribute) for attribute in node.attribute}
        if unknown := sorted(set(attributes) - set(self.signature.parameters)):
            raise UnsupportedError(f"its attribute {unknown[0]!r} has no lowering")
        context = {"opset": opset, "outputs": len(node.output)}
        attributes |= {name: value for name, value in context.items() if name in self.signature.parameters}
        try:
            self.signature.bind(*inputs, **attributes)
        except TypeError as error:
            raise ModelError(f"its inputs and attributes do not fit the operator: {error}") from None
        result = self.function(*inputs, **attributes)
        results = [result] if isinstance(result, Tensor) else result
        if any(node.output[len(results) :]):
            raise UnsupportedError(f"only its first {len(results)} output(s) have a lowering")
        return results


LOWERINGS: dict[str, list[Lowering]] = {}


def operator(name: str, *, since: int = OLDEST_OPSET) -> Callable[[Function], Function]:
    """Register a lowering, which holds from opset `since` up to the operator's next one.

    Inputs are positional, and None where the node leaves one out. Attributes are keywords with ONNX's defaults: strings
    arrive as `str` and tensors as arrays. A keyword `opset` or `outputs` receives the model's opset or the node's
    number of outputs. Raise UnsupportedError for a valid node that must fall back, and ModelError for an invalid one.
    """

    def register(function: Function) -> Function:
        LOWERINGS.setdefault(name, []).append(Lowering(function, since, inspect.signature(function)))
        LOWERINGS[name].sort(key=lambda lowering: -lowering.since)
        return function

    return register


def find(node: onnx.NodeProto, opset: int) -> Lowering | None:
    versions = LOWERINGS.get(node.op_type, []) if node.domain in ("", "ai.onnx") else []
    return next((lowering for lowering in versions if lowering.since <= opset), None)


def _attribute_value(attribute: onnx.AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if attribute.type == onnx.AttributeProto.STRING:
        return value.decode(errors="replace")
    if attribute.type == onnx.AttributeProto.STRINGS:
        return [item.decode(errors="replace") for item in value]
    return onnx.numpy_helper.to_array(value) if attribute.type == onnx.AttributeProto.TENSOR else value
