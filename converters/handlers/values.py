"""Handlers written as formulas: inputs are `Value`s with ordinary operators, and attributes are keywords."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray
from onnx import helper
from tf2onnx import handler, utils

Handler = Callable[[Any, Any], None]  # it gets tf2onnx's graph and a node, and replaces the node
HANDLERS: dict[str, Handler] = {}
_FOLDED = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.floor_divide, "Min": np.minimum}

TO_THE_END = 2**31 - 1  # ONNX clamps the end of a slice to its axis


def _operator(name: str) -> Callable[[Value, Operand], Value]:
    return lambda x, other: x._binary(name, other)


@dataclass(frozen=True)
class Value:
    """A tensor of tf2onnx's graph. New nodes are named after `scope`, which holds the user's layer name."""

    graph: Any
    name: str
    scope: str

    @property
    def dtype(self) -> np.dtype[Any]:
        return helper.tensor_dtype_to_np_dtype(self.graph.get_dtype(self.name))

    @property
    def is_integer(self) -> bool:
        return self.dtype.kind in "iu"

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f" or self.dtype.name == "bfloat16"

    @property
    def has_rank(self) -> bool:
        return self.graph.get_shape(self.name) is not None

    @property
    def shape(self) -> list[int | None]:
        if (sizes := self.graph.get_shape(self.name)) is None:
            raise ValueError(f"the rank of '{self.name}' is unknown")
        return [None if size is None or size < 0 else size for size in sizes]

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def known(self) -> NDArray[Any] | None:
        """The contents, if they are constant."""
        node = self.graph.get_node_by_output(self.name)
        while node is not None and node.type == "Identity":
            node = node.inputs[0]
        return np.asarray(node.get_tensor_value(as_list=False)) if node is not None and node.is_const() else None

    def required(self, role: str) -> NDArray[Any]:
        """The contents of an argument that ONNX only takes as an attribute."""
        if (known := self.known) is None:
            raise ValueError(f"its {role} must be a constant")
        return known

    def constant(self, contents: ArrayLike, dtype: DTypeLike = np.int64) -> Value:
        node = self.graph.make_const(utils.make_name(f"{self.scope}/constant"), np.array(contents, dtype))
        return Value(self.graph, node.output[0], self.scope)

    def several(self, count: int, operator: str, *others: Operand | None, **attributes: Any) -> list[Value]:
        """The `count` results of an ONNX operator. A number takes this value's type, and a list is int64."""
        names = ["" if other is None else self._operand(other).name for other in others]
        node = self.graph.make_node(operator, [self.name, *names], attributes, count, op_name_scope=self.scope)
        for name in node.output:
            if not self.graph.get_dtype(name):
                self.graph.copy_dtype(self.name, name)
        return [Value(self.graph, name, self.scope) for name in node.output]

    def apply(self, operator: str, *others: Operand | None, **attributes: Any) -> Value:
        return self.several(1, operator, *others, **attributes)[0]

    def unsqueeze(self, *axes: int) -> Value:
        return self.apply("Unsqueeze", list(axes))

    def squeeze(self, *axes: int) -> Value:
        return self.apply("Squeeze", list(axes))

    def split(self, count: int, axis: int = 0) -> list[Value]:
        return self.several(count, "Split", axis=axis, num_outputs=count)

    def pick(self, index: int, axis: int) -> Value:
        """What lies at `index` of an axis, without that axis."""
        return self.apply("Gather", self.constant(index), axis=axis)

    def cast(self, dtype: DTypeLike) -> Value:
        if self.dtype == dtype:
            return self
        if (known := self.known) is not None:
            return self.constant(known.astype(dtype), dtype)
        return self.apply("Cast", to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def widened(self) -> Value:
        """16-bit floats as float32. They are too coarse for sums and formulas, and onnxruntime cannot scatter them."""
        return self.cast(np.float32) if self.is_float and self.dtype.itemsize == 2 else self

    def where(self, yes: Value, no: Operand) -> Value:
        result = self.apply("Where", yes, yes._operand(no))
        self.graph.copy_dtype(yes.name, result.name)
        return result

    def sizes(self, start: int = 0, end: int | None = None) -> Value:
        """Part of the shape, as a vector."""
        sizes = self.shape[start:end] if self.has_rank else [None]
        if None not in sizes:
            return self.constant(np.array(sizes))
        return self.apply("Shape").part(start, TO_THE_END if end is None else end)

    def size(self, axis: int) -> Value:
        """The size of one axis, as a vector."""
        return self.sizes(axis, None if axis == -1 else axis + 1)

    def sizes_after(self, leading: Value) -> Value:
        """The shape, without as many of its first axes as `leading` has."""
        if leading.has_rank:
            return self.sizes(leading.rank)
        return self.sizes().part(leading.sizes().sizes(), TO_THE_END)

    def part(self, start: int | Value, end: int | Value) -> Value:
        """A slice along the first axis."""
        if isinstance(start, int) and isinstance(end, int) and (known := self.known) is not None:
            return self.constant(known[start:end], known.dtype)
        return self.apply("Slice", *([bound] if isinstance(bound, int) else bound for bound in (start, end)))

    def entry(self, index: int) -> Value:
        """One element of a vector, as a vector."""
        return self.part(index, index + 1)

    def product(self) -> Value:
        """The product of a vector's elements, as a vector."""
        if (known := self.known) is not None:
            return self.constant([known.prod()], known.dtype)
        return self.vector(1, self).apply("ReduceProd")

    def vector(self, *parts: int | Value) -> Value:
        """Integers and int64 vectors, end to end. This value only lends its graph."""
        contents = [np.array([part]) if isinstance(part, int) else part.known for part in parts]
        if all(part is not None for part in contents):
            return self.constant(np.concatenate([part for part in contents if part is not None]))
        return concatenate(self.constant([part]) if isinstance(part, int) else part for part in parts)

    def full(self, fill: ArrayLike, dtype: DTypeLike = np.int64) -> Value:
        """A tensor whose shape is this vector, as `np.full` makes one."""
        return self.constant(fill, dtype).apply("Expand", self.cast(np.int64))

    def reshape(self, *sizes: int | Value) -> Value:
        if all(isinstance(size, int) for size in sizes) and (known := self.known) is not None:
            return self.constant(known.reshape([size for size in sizes if isinstance(size, int)]), known.dtype)
        shape = self.vector(*sizes) if sizes else self.constant([])
        # ONNX forbids a -1 beside allowzero only where a size is 0 too, but then the -1 has no value anyway.
        return self.apply("Reshape", shape, **({} if sizes == (-1,) else {"allowzero": 1}))

    def transpose(self, *order: int) -> Value:
        return self.apply("Transpose", perm=order)

    def at_least(self, low: int) -> Value:
        return self.apply("Max", low) if (known := self.known) is None else self.constant(known.clip(low), self.dtype)

    def checked_indices(self, size: Value) -> Value:
        """Negative indices go out of range. TensorFlow refuses them, whereas ONNX would count them from the end."""
        return (self < 0).where(size, self)

    def refusing(self, faults: Value) -> Value:
        """These integers, if every one of `faults` is 0. ONNX has no assertion, but an index can be out of range."""
        if (known := faults.known) is None:
            return self + self.constant([0]).apply("Gather", faults.apply("Abs").apply("ReduceSum"))
        if known.any():
            raise ValueError("its arguments do not fit each other")
        return self

    def count_up(self) -> Value:
        """0, 1, … up to this single number."""
        return self.constant(0, self.dtype).apply("Range", self.reshape(), 1)

    __add__ = __radd__ = _operator("Add")
    __sub__ = _operator("Sub")
    __mul__ = __rmul__ = _operator("Mul")
    __truediv__ = _operator("Div")  # integers round towards zero
    __lt__ = _operator("Less")
    __le__ = _operator("LessOrEqual")
    __gt__ = _operator("Greater")
    __ge__ = _operator("GreaterOrEqual")
    __and__ = _operator("And")
    __or__ = _operator("Or")
    equal = _operator("Equal")
    at_most = _operator("Min")

    def __neg__(self) -> Value:
        return self.apply("Neg")

    def __invert__(self) -> Value:
        return self.apply("Not")

    def __abs__(self) -> Value:
        return self.apply("Abs")

    def __rsub__(self, other: float) -> Value:
        return self._operand(other) - self

    def __rtruediv__(self, other: float) -> Value:
        return self._operand(other) / self

    def _binary(self, operator: str, other: Operand) -> Value:
        """Arithmetic on constant int64 operands is folded, so that sizes that are known stay known."""
        other = self._operand(other)
        if operator in _FOLDED:
            a, b = (x.known if x.dtype == np.int64 else None for x in (self, other))
            if a is not None and b is not None and (operator != "Div" or ((a >= 0).all() and (b > 0).all())):
                return self.constant(_FOLDED[operator](a, b))
        return self.apply(operator, other)

    def _operand(self, other: Operand) -> Value:
        if isinstance(other, Value):
            return other
        return self.constant(other, np.int64 if isinstance(other, list) else self.dtype)


Operand = Value | float | list[int]
_Formula = TypeVar("_Formula", bound=Callable[..., Value | Sequence[Value] | None])


def concatenate(parts: Iterable[Value], axis: int = 0) -> Value:
    first, *rest = parts
    return first.apply("Concat", *rest, axis=axis)


def translates(*operations: str) -> Callable[[_Formula], _Formula]:
    """Register a formula. It returns the operation's results, or None to leave this node to tf2onnx.

    To refuse a form, it raises a ValueError that says what is amiss, such as "its axis must be a constant".

    Its keywords get the attributes of their names, and one whose type is a NamedTuple gets an attribute for each field.
    Three more say what TensorFlow knows of the results, since tf2onnx drops most attributes that name a type:
    `result_shape` (-1 is an unknown size) and `result_dtype` of the first, and `result_types` of them all.
    """

    def register(formula: _Formula) -> _Formula:
        def handle(graph: Any, node: Any) -> None:
            results = formula(*(Value(graph, name, node.name) for name in node.input), **keywords(formula, node))
            if results is None:
                _leave_to_tf2onnx(graph, node)
            else:
                _replace(graph, node, [results] if isinstance(results, Value) else results)

        HANDLERS.update(dict.fromkeys(operations, handle))
        return formula

    return register


def keywords(formula: Callable[..., Any], node: Any) -> dict[str, Any]:
    """The keyword arguments with which a formula translates a node."""
    parameters = inspect.signature(formula).parameters.values()
    wanted = {p.name: p.annotation for p in parameters if p.kind == p.KEYWORD_ONLY}
    found = _attributes(node, wanted)
    for name, annotation in wanted.items():
        if name == "result_shape":
            found[name] = node.output_shapes[0]
        elif name == "result_dtype":
            found[name] = helper.tensor_dtype_to_np_dtype(node.output_dtypes[0])
        elif name == "result_types":
            found[name] = [helper.tensor_dtype_to_np_dtype(code) for code in node.output_dtypes]
        elif hasattr(annotation, "_fields"):
            found[name] = annotation(**_attributes(node, annotation._fields))
    return found


def _attributes(node: Any, names: Iterable[str]) -> dict[str, Any]:
    found = {name: node.get_attr_value(name) for name in names if name in node.attr}
    return {name: x.decode() if isinstance(x, bytes) else x for name, x in found.items()}


def _replace(graph: Any, node: Any, results: Sequence[Value]) -> None:
    outputs = list(zip(node.output, node.output_shapes, node.output_dtypes, results, strict=True))
    graph.remove_node(node.name)
    for name, shape, dtype, result in outputs:
        graph.make_node("Identity", [result.name], outputs=[name], op_name_scope=node.name, dtypes=[dtype])
        if shape is not None:
            graph.set_shape(name, shape)


def _leave_to_tf2onnx(graph: Any, node: Any) -> None:
    tables = handler.tf_op.get_opsets()[""][: graph.opset + 1]
    function, options = next(table[node.type] for table in reversed(tables) if node.type in table)
    operation, node.type = node.type, options.get("onnx_op", node.type)
    function(graph, node, **{**options, "tf_op": operation}, initialized_tables={}, dequantize=False)
