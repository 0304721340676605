"""TensorFlow's operations on lists. Each function gets the operation and its operands, and returns its results."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from onnxcl.converters.control import lists, ragged
from onnxcl.converters.control.lists import Dense, List, Packed, Unwritten
from onnxcl.converters.control.ragged import Ragged, RaggedList, RaggedRows
from onnxcl.converters.control.subgraphs import Item, copied, static_shape
from onnxcl.converters.handlers.values import Value

_Rule = TypeVar("_Rule", bound=Callable[..., Sequence[Item]])
LIST_OPERATIONS: dict[str, Callable[..., Sequence[Item]]] = {}


def _lowers(*operations: str) -> Callable[[_Rule], _Rule]:
    def register(rule: _Rule) -> _Rule:
        LIST_OPERATIONS.update(dict.fromkeys(operations, rule))
        return rule

    return register


@_lowers("Identity")
def identity(operation: Any, items: Item) -> list[Item]:
    return [items]


@_lowers("TensorListReserve")
def reserve(operation: Any, element_shape: Value, length: Value) -> list[List]:
    items, known = Unwritten(_vector(length)), element_shape.known
    return [items if known is None or (known < 0).any() else _readable(operation, items, element_shape)]


@_lowers("EmptyTensorList")
def empty(operation: Any, element_shape: Value, capacity: Value) -> list[List]:
    return reserve(operation, element_shape, capacity.constant(0))


@_lowers("TensorListFromTensor")
def from_tensor(operation: Any, rows: Item, element_shape: Value) -> list[Item]:
    return [Dense(rows) if isinstance(rows, Value) else rows]


@_lowers("TensorListSplit")
def split(operation: Any, x: Value, element_shape: Value, lengths: Value) -> list[List]:
    inner = x.sizes(1)
    inner = inner.apply("Expand", inner.vector(lengths.sizes(), inner.sizes()))
    shapes = lengths.apply("Unsqueeze", [1]).apply("Concat", inner, axis=1)
    return [lists.pack(x.reshape(-1), copied(shapes, [None, static_shape(x).rank]))]


@_lowers("TensorListLength", "Shape")
def length(operation: Any, items: Item) -> list[Value]:
    result = items.length.cast(operation.outputs[0].dtype.as_numpy_dtype)
    return [result if operation.type == "Shape" else result.reshape()]


@_lowers("TensorListResize")
def resize(operation: Any, items: Item, length: Value) -> list[List]:
    return [lists.resized(_plain(items), _vector(length))]


@_lowers("TensorListSetItem")
def set_item(operation: Any, items: Item, index: Value, item: Item) -> list[List]:
    return [write(operation, items, _vector(index), _single(item))]


@_lowers("TensorListPushBack")
def push_back(operation: Any, items: Item, item: Item) -> list[List]:
    return [lists.extended(_plain(items), _single(item))]


@_lowers("TensorListScatterIntoExistingList")
def scatter_into(operation: Any, items: Item, rows: Value, indices: Value) -> list[List]:
    if (known := indices.known) is not None and np.array_equal(known, np.arange(known.size)):
        return [lists.put(_plain(items), None, Dense(rows))]
    return [write(operation, items, indices.cast(np.int64), Dense(rows))]


@_lowers("TensorListScatterV2")
def scatter(operation: Any, rows: Value, indices: Value, element_shape: Value, length: Value) -> list[List]:
    return scatter_into(operation, Unwritten(_vector(length).at_least(0)), rows, indices)


def write(operation: Any, items: Item, indices: Value, new: Dense | Packed) -> List:
    """What a SetItem or a scatter does, for any number of elements."""
    attributes, items = operation.node_def.attr, _plain(items)
    if operation.type != "TensorListSetItem" or attributes["resize_if_index_out_of_bounds"].b:
        items = lists.resized(items, indices.vector(items.length, indices + 1).apply("ReduceMax"))
    return lists.put(items, indices, new)


@_lowers("TensorListGetItem")
def get_item(operation: Any, items: Item, index: Value, element_shape: Value) -> list[Item]:
    if isinstance(items, RaggedRows):
        return [ragged.row(items, _vector(index))]
    return [_element(_readable(operation, items, element_shape), index, operation.outputs[0].shape)]


@_lowers("TensorListPopBack")
def pop_back(operation: Any, items: Item, element_shape: Value) -> list[Item]:
    items = _readable(operation, items, element_shape)
    last = items.length - 1
    return [lists.resized(items, last), _element(items, last.reshape(), operation.outputs[1].shape)]


@_lowers("TensorListGather")
def gather(operation: Any, items: Item, indices: Value, element_shape: Value) -> list[Value]:
    return [lists.gather(_readable(operation, items, element_shape), indices, operation.outputs[0].shape[1:])]


@_lowers("TensorListStack")
def stack(operation: Any, items: Item, element_shape: Value) -> list[Item]:
    if isinstance(items, RaggedRows | RaggedList):
        return [items]
    return [lists.gather(_readable(operation, items, element_shape), None, operation.outputs[0].shape[1:])]


@_lowers("TensorListConcatV2")
def concatenate(operation: Any, items: Item, element_shape: Value, leading_sizes: Value) -> Sequence[Value]:
    if (known := leading_sizes.known) is None or known.size:
        raise ValueError("its leading_dims must be empty")
    if isinstance(items, Unwritten):  # only an empty list can do without its elements' first size
        element_shape = element_shape.at_least(0)
    return lists.concatenate(_readable(operation, items, element_shape), operation.outputs[0].shape[1:])


@_lowers("RaggedTensorToVariant")
def encode(operation: Any, *parts: Value) -> list[Item]:
    splits, values = tuple(x.cast(np.int64) for x in parts[:-1]), parts[-1]
    if not operation.get_attr("batched_input"):
        return [Ragged((*map(ragged.row_lengths, splits), values))]
    if not splits:
        raise ValueError("its batch must be ragged")
    return [RaggedRows(splits, values)]


@_lowers("RaggedTensorFromVariant")
def decode(operation: Any, encoded: Item) -> list[Value]:
    dtype = operation.get_attr("Tsplits").as_numpy_dtype
    if isinstance(encoded, RaggedRows):
        return [*(x.cast(dtype) for x in encoded.splits), encoded.values]
    if isinstance(encoded, Ragged):
        *lengths, values = encoded.parts
    elif isinstance(encoded, RaggedList):
        joined = [lists.concatenate(part, tf.TensorShape([])) for part in encoded.parts[:-1]]
        joined.append(lists.concatenate(encoded.parts[-1], operation.outputs[-1].shape[1:]))
        *lengths, values = joined[0][1], *(part for part, _ in joined)
    else:
        raise ValueError("it must decode what tf.map_fn has encoded")
    return [*(ragged.row_splits(x, dtype) for x in lengths), values]


def _vector(number: Value) -> Value:
    return number.cast(np.int64).reshape(1)


def _plain(items: Item) -> List:
    if not isinstance(items, List):
        raise ValueError("ragged tensors can only be in the lists that tf.map_fn makes")
    return items


def _single(item: Item) -> Dense:
    if not isinstance(item, Value):
        raise ValueError("its element must be a plain tensor")
    return Dense(item.apply("Unsqueeze", [0]))


def _readable(operation: Any, items: Item, element_shape: Value) -> Dense | Packed:
    if not isinstance(plain := _plain(items), Unwritten):
        return plain
    dtype = operation.get_attr("element_dtype").as_numpy_dtype
    return Dense(lists.zeros(dtype, plain.length, element_shape.cast(np.int64).reshape(-1)))


def _element(items: Dense | Packed, index: Value, shape: Any) -> Value:
    if isinstance(items, Dense):
        return items.rows.apply("Gather", index)
    return lists.gather(items, _vector(index), shape).apply("Squeeze", [0])
