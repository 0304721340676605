"""ONNX has no complex states or results, so a complex tensor enters and leaves a subgraph as two real ones."""

from typing import Any, NamedTuple

from onnxcl.converters.control.subgraphs import Item
from onnxcl.converters.handlers.complex_numbers import PART_TYPES
from onnxcl.converters.handlers.values import Value

NOT_IN_LISTS = "a TensorArray, as in tf.map_fn, cannot hold complex numbers. Pass their real and imaginary parts"


class Parts(NamedTuple):
    real: Value
    imag: Value


def parted(item: Item) -> Item:
    if not isinstance(item, Value) or (code := PART_TYPES.get(item.graph.get_dtype(item.name))) is None:
        return item
    return Parts(_untranslated("Real", code, item), _untranslated("Imag", code, item))


def joined(item: Item) -> Item:
    if not isinstance(item, Parts):
        return item
    code = next(whole for whole, part in PART_TYPES.items() if part == item.real.graph.get_dtype(item.real.name))
    return _untranslated("Complex", code, *item)


def _untranslated(operation: str, code: int, *operands: Value) -> Value:
    graph, scope, names = operands[0].graph, operands[0].scope, [x.name for x in operands]
    kinds: dict[str, Any] = {"shapes": [graph.get_shape(names[0])], "dtypes": [code], "infer_shape_dtype": False}
    node = graph.make_node(operation, names, skip_conversion=False, op_name_scope=scope, **kinds)
    return Value(graph, node.output[0], scope)
