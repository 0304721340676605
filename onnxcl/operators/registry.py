"""The table of lowerings, and the call that hands one an ONNX node's inputs and attributes."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import onnx

from onnxcl.errors import ModelError, UnsupportedError
from onnxcl.graph.dtypes import Data
from onnxcl.graph.tensor import Tensor
from onnxcl.keyword_groups import ungrouped

OLDEST_OPSET = 7
Subgraph: TypeAlias = Callable[..., list[Tensor]]
Function = TypeVar("Function", bound=Callable[..., Tensor | Sequence[Tensor]])


@dataclass(frozen=True)
class Lowering:
    function: Callable[..., Tensor | Sequence[Tensor]]
    since: int
    signature: inspect.Signature

    def __call__(
        self, node: onnx.NodeProto, inputs: Sequence[Tensor | None], subgraphs: Mapping[str, Subgraph], **context: Any
    ) -> Sequence[Tensor]:
        result = call_with(self.function, self.signature, node, inputs, subgraphs, **context)
        results = [result] if isinstance(result, Tensor) else result
        if any(node.output[len(results) :]):
            raise UnsupportedError(f"only its first {len(results)} output(s) have a lowering")
        return results


LOWERINGS: dict[str, list[Lowering]] = {}


def operator(name: str, *, since: int | None = None) -> Callable[[Function], Function]:
    """Register a lowering, which holds from opset `since` up to the operator's next one.

    Another domain goes before the name, and `since` then counts that domain's own versions.

    Inputs are positional, and None where the node leaves one out. Attributes are keywords with ONNX's defaults: strings
    arrive as `str`, tensors as arrays and graphs as functions. A keyword `opset` or `outputs` receives the model's
    opset or the node's number of outputs, and `evaluate(name, given)` lowers a value of the model from others.
    An attribute with one of those names arrives with an underscore after it.
    Attributes that several operators have may come together, in a keyword whose type is a dataclass such as `Window`.

    Raise UnsupportedError for a valid node that must fall back, and ModelError for an invalid one.
    """
    first = since or (1 if "." in name else OLDEST_OPSET)

    def register(function: Function) -> Function:
        flat = ungrouped(function)
        LOWERINGS.setdefault(name, []).append(Lowering(flat, first, inspect.signature(flat)))
        LOWERINGS[name].sort(key=lambda lowering: -lowering.since)
        return function

    return register


def find(node: onnx.NodeProto, opsets: Mapping[str, int]) -> Lowering | None:
    """The lowering that holds for a node in a model with these opsets."""
    name = f"{node.domain}.{node.op_type}" if node.domain else node.op_type
    opset = opsets.get(node.domain, 1 if node.domain else 0)
    return next((lowering for lowering in LOWERINGS.get(name, []) if lowering.since <= opset), None)


def call_with(
    function: Callable[..., Any],
    signature: inspect.Signature,
    node: onnx.NodeProto,
    inputs: Sequence[Any],
    subgraphs: Mapping[str, Any],
    **context: Any,
) -> Any:
    """Call a lowering or a driver with a node's inputs and attributes, and whatever of `context` it asks for."""
    context["outputs"] = len(node.output)
    attributes = {attribute.name: _attribute_value(attribute) for attribute in node.attribute[:]} | dict(subgraphs)
    attributes = {f"{name}_" if name in context else name: value for name, value in attributes.items()}
    if unknown := sorted(name for name in attributes if name not in signature.parameters):
        raise UnsupportedError(f"its attribute {unknown[0]!r} has no lowering")
    attributes |= {name: value for name, value in context.items() if name in signature.parameters}
    try:
        return function(*inputs, **attributes)
    except TypeError:
        try:
            signature.bind(*inputs, **attributes)
        except TypeError as error:
            raise ModelError(f"its inputs and attributes do not fit the operator: {error}") from None
        raise


def _attribute_value(attribute: onnx.AttributeProto) -> Any:
    if attribute.ref_attr_name:
        raise ModelError(f"its attribute {attribute.name!r} refers to one of a function, but it is in none")
    value = onnx.helper.get_attribute_value(attribute)
    if attribute.type == onnx.AttributeProto.STRING:
        return value.decode(errors="replace")
    if attribute.type == onnx.AttributeProto.STRINGS:
        return [item.decode(errors="replace") for item in value]
    return array_of(value) if attribute.type == onnx.AttributeProto.TENSOR else value


def array_of(tensor: onnx.TensorProto) -> Data:
    """A tensor's elements. If they do not fit its header, the ModelError holds a clause for the caller's sentence."""
    if min(tensor.dims, default=0) < 0:
        raise ModelError(f"shape {list(tensor.dims)} has a negative size")
    if not tensor.data_type or tensor.data_type not in onnx.TensorProto.DataType.values():
        raise ModelError(f"{tensor.data_type} is not the number of an element type")
    try:
        return onnx.numpy_helper.to_array(tensor)
    except (ValueError, TypeError, IndexError, OverflowError) as error:
        raise ModelError(f"the contents do not fit shape {list(tensor.dims)} ({str(error)[:120]})") from None
