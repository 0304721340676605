"""The load and store hooks: straight-line C that computes a group's nodes at a symbolic index.

A vector is an index that contains the symbol `lane`. Where the algebra shows that the lanes lie side by side in memory,
or that they share an address or a condition, the code is one vector operation. Anywhere else it goes lane by lane.
"""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TypeAlias

from onnxcl.codegen import lookups
from onnxcl.codegen.group import is_fed, is_literal, offset_in_buffer
from onnxcl.codegen.kernel import Kernel
from onnxcl.codegen.scalars import Value, bitcast, c_type, call, cast, literal, spread, suffix
from onnxcl.graph.contractions import JoinParts
from onnxcl.graph.dims import Dim, Shape, divide, index_symbol, multiple_of, names, proven, same, substitute
from onnxcl.graph.dtypes import FLOAT16, FLOAT32, INT64, DType, element, is_float, widened
from onnxcl.graph.indexing import flatten, reindex
from onnxcl.graph.node import as_dim
from onnxcl.graph.primitives import Bitcast, Cast, Concat, Constant, Copy, Gather, Iota, Map, replaced
from onnxcl.graph.quantized import Dequantize, Words
from onnxcl.graph.recurrence import ITERATION, Iteration
from onnxcl.graph.searches import SortedScatter
from onnxcl.graph.tensor import Tensor
from onnxcl.graph.updates import Write
from onnxcl.graph.views import Pad, Permute, View, broadcast_index

LANE = "lane"
Choice: TypeAlias = tuple[list[Dim], Tensor, Shape]  # conditions, and the node and index to read if they all hold


def lane(lanes: int) -> Dim:
    return index_symbol(LANE, lanes)


class Block:
    def __init__(self, kernel: Kernel, lanes: int, known: Mapping[Tensor, Value] | None = None) -> None:
        """`known` holds the anchors' values, which the template has computed."""
        self.kernel, self.lanes, self.known = kernel, lanes, known or {}
        self._lines: list[str] = []
        self._values: ChainMap[tuple[Tensor, str], Value] = ChainMap()

    def __str__(self) -> str:
        return "\n".join(["{", *self._lines, "}"])

    def write(self, line: str) -> None:
        self._lines.append(line)

    def lanes_at(self, index: Shape) -> int:
        return self.lanes if has_lane(index) else 1

    def assign(self, variable: str, node: Tensor, index: Shape) -> Block:
        self.write(f"{variable} = {self.vector(node, index, self.lanes)};")
        return self

    def accumulate(self, variable: str, function: str, node: Tensor, index: Shape) -> Block:
        if function == "add" and node.op == Map("mul") and node in self.kernel.group.nodes and _is_real(node):
            a, b = (self.vector(x, broadcast_index(index, x.shape), self.lanes) for x in node.inputs)
            self.write(f"{variable} = multiply_add{suffix(self.lanes)}({a}, {b}, {variable});")
        elif function in ("max", "min") and _is_real(node) and self.kernel.target.backend == "cpu":
            # The test for a NaN does not wait for the total, and the rest is one instruction without a branch.
            x, comparison = self.vector(node, index, self.lanes), ">" if function == "max" else "<"
            nan = f"({c_type(node.dtype, self.lanes)})NAN"
            self.write(f"{variable} = {x} != {x} ? {nan} : {x} {comparison} {variable} ? {x} : {variable};")
        else:
            arguments = [variable, self.vector(node, index, self.lanes)]
            self.write(f"{variable} = {call(function, arguments, node.dtype, self.lanes)};")
        return self

    def store(self, outputs: Iterable[Tensor], start: Shape) -> Block:
        """Store `outputs` where the group's own index `start` leads. All loads come first, so they can overlap."""
        placed = [(node, self._follow(node, start)) for node in outputs]
        texts = [self.vector(node, index, self.lanes) for node, index in placed]
        for (node, index), text in zip(placed, texts, strict=True):
            encoded = self.kernel.storage(node).encode.format(text, n=suffix(self.lanes))
            if isinstance(node.op, Write):
                index = self._written(node, node.op.axis, index)
            self._store(node, offset_in_buffer(node, index), encoded)
        return self

    def _written(self, node: Tensor, axis: int, index: Shape) -> Shape:
        """Where in a cache the new element at `index` goes."""
        positions = node.inputs[2]
        position = self.value(positions, broadcast_index(index, positions.shape))
        if position.lanes > 1:
            self.kernel.split_stores += 1  # which rules out this walk
        name = self.name()
        self.write(f"const idx {name} = {position.text};")
        return replaced(index, axis, index_symbol(name, node.shape[axis]))

    def _follow(self, node: Tensor, start: Shape) -> Shape:
        """Where an element of the anchor has moved to in `node`."""
        members = self.kernel.group.members
        if node in self.kernel.group.anchors or node not in members:
            return start
        if isinstance(node.op, View):
            (x,) = node.inputs
            index = self._follow(x, start)
            return node.op.reshaped(index) if isinstance(node.op, Permute) else reindex(index, x.shape, node.shape)
        carrier = next((x for x in node.inputs if x in members and same(x.shape, node.shape)), None)
        return start if carrier is None else self._follow(carrier, start)

    def vector(self, node: Tensor, index: Shape, lanes: int) -> str:
        return spread(self.value(node, index), node.dtype, lanes)

    def value(self, node: Tensor, index: Shape) -> Value:
        if node in self.known:
            return self.known[node]
        key = node, str(index)
        if key not in self._values:
            self._values[key] = self._compute(node, index)
        return self._values[key]

    def _compute(self, node: Tensor, index: Shape) -> Value:
        op = node.op
        if is_literal(node) and node.value is not None:
            return Value(literal(node.value.flat[0], node.dtype), 1)
        if is_literal(node) or (isinstance(op, Iota) and node in self.kernel.group.nodes):
            return self._counted(node, index)
        if node not in self.kernel.group.nodes or isinstance(op, Words):
            return self._read(node, index)
        if isinstance(op, Write):
            return self.value(node.inputs[1], index)
        if isinstance(op, Dequantize):
            return self._dequantized(node, op, index)
        if isinstance(op, JoinParts):
            return self.each_lane(node, index) if has_lane(index[:-1]) else lookups.join_parts(self, node, op, index)
        if isinstance(op, Pad):
            (x,) = node.inputs
            choice = op.conditions(index, x.shape), x, op.source(index, x.shape)
            return self._padded_read(node, index, op.fill) or self._choose(node, index, [choice], op.fill)
        if isinstance(op, View):
            return self.value(node.inputs[0], op.source(index, node.inputs[0].shape))
        if isinstance(op, Concat):
            choices, position = list[Choice](), index[op.axis]
            for x in node.inputs:
                inside = [x.shape[op.axis] - 1 - position] if len(choices) < len(node.inputs) - 1 else []
                choices.append((inside, x, replaced(index, op.axis, position)))
                position = position - x.shape[op.axis]
            return self._choose(node, index, choices, 0)
        if isinstance(op, Gather | SortedScatter):
            axes = lookups.looked_up_axes(node)
            return self.each_lane(node, index) if has_lane(index[axes]) else lookups.look_up(self, node, index)
        if isinstance(op, Iteration):
            return Value(f"((int){self.kernel.text(index_symbol(ITERATION, op.iterations))})", 1)
        values = [self.value(x, broadcast_index(index, x.shape)) for x in node.inputs]
        if isinstance(op, Copy):
            return values[0]
        if isinstance(op, Cast):
            dtype = node.dtype if op.rounds else widened(node.dtype)
            return self.define(dtype, values[0].lanes, cast(values[0], node.inputs[0].dtype, dtype))
        if isinstance(op, Bitcast):
            return self.define(node.dtype, values[0].lanes, bitcast(values[0], node.inputs[0].dtype, node.dtype))
        assert isinstance(op, Map), f"{node} cannot be computed inside another node's kernel"
        lanes = max(value.lanes for value in values)
        arguments = [spread(value, x.dtype, lanes) for value, x in zip(values, node.inputs, strict=True)]
        if op.function in ("max", "min") and is_float(node.dtype) and any(map(_is_number, node.inputs)):
            # Beside a number, one comparison keeps a NaN, and is one instruction.
            bound, free = arguments if _is_number(node.inputs[0]) else arguments[::-1]
            comparison = ">" if op.function == "max" else "<"
            return self.define(node.dtype, lanes, f"{bound} {comparison} {free} ? {bound} : {free}")
        return self.define(node.dtype, lanes, call(op.function, arguments, node.inputs[-1].dtype, lanes))

    def _dequantized(self, node: Tensor, op: Dequantize, index: Shape) -> Value:
        (words, *others), (*row, term), lanes = node.inputs, index, self.lanes_at(index)
        word, place = divide(term, op.per_word(words.dtype))
        codes, n = self.vector(words, (*row, word), lanes), suffix(lanes)
        if op.bits > 8:
            return Value(codes, lanes)
        shifts = ", ".join(self.kernel.text(_at_lane(op.shift(place), number)) for number in range(lanes))
        block = (*row, divide(term, op.block)[0])
        scale, zero = (self.vector(x, broadcast_index(block, x.shape), lanes) for x in others)
        codes = f"convert_int{n}(convert_uint{n}({codes}) >> (uint{n})({shifts}) & {2**op.bits - 1}u)"
        return self.define(FLOAT32, lanes, f"(convert_float{n}({codes}) - convert_float{n}({zero})) * {scale}")

    def _counted(self, node: Tensor, index: Shape) -> Value:
        """An iota, or symbolic sizes: values that come from index arithmetic."""
        if has_lane(index):
            return self.each_lane(node, index, split=False)
        text = self.kernel.text(flatten(index, node.shape))
        if isinstance(node.op, Constant):
            *first, last = (self.kernel.text(as_dim(size), "(widest)") for size in node.op.value.flat)
            text = "".join(f"{text} == {number} ? {size} : " for number, size in enumerate(first)) + last
        return self.define(node.dtype, 1, cast(Value(f"({text})", 1), INT64, node.dtype))

    def _read(self, node: Tensor, index: Shape) -> Value:
        row, pointer, offset = self.kernel.storage(node), self.kernel.pointer(node), offset_in_buffer(node, index)
        if LANE not in names(offset):
            return self.define(node.dtype, 1, row.decode.format(f"{pointer}[{self.kernel.text(offset)}]", n=""))
        first = offset - lane(self.lanes)
        if LANE in names(first):
            self.kernel.strided_reads.append(offset)
            return self.each_lane(node, index)
        return self.define(node.dtype, self.lanes, row.decode.format(self._stored_vector(node, first), n=self.lanes))

    def stored_halves(self, node: Tensor, index: Shape) -> str | None:
        """A vector's bits, if it is only a view of halves that lie side by side in memory."""
        while node in self.kernel.group.nodes:
            if not isinstance(node.op, View) or isinstance(node.op, Pad):
                return None
            index, node = node.op.source(index, node.inputs[0].shape), node.inputs[0]
        first = offset_in_buffer(node, index) - lane(self.lanes)
        is_halves = not is_literal(node) and self.kernel.storage(node).decode == element(FLOAT16).decode
        return self._stored_vector(node, first) if is_halves and LANE not in names(first) else None

    def _stored_vector(self, node: Tensor, first: Dim) -> str:
        address = f"{self.kernel.pointer(node)} + ({self.kernel.text(first)})"
        # Only a cast tells a GPU's compiler that the address is aligned, and earns one wide load.
        aligned = f"(*(global const {self.kernel.storage(node).storage}{self.lanes} *)({address}))"
        is_loose = is_fed(node) and self.kernel.target.backend == "cpu"
        return aligned if multiple_of(first, self.lanes) and not is_loose else f"vload{self.lanes}(0, {address})"

    def _padded_read(self, node: Tensor, index: Shape, fill: float) -> Value | None:
        """A vector of a padded image, with only the load under a condition. A GPU then needs no branch, and so can
        start all of a window's loads before it waits for one."""
        if self.kernel.target.backend != "gpu" or self.lanes == 1 or abs(fill) not in (0, math.inf):
            return None
        conditions: list[Dim] = []
        while node in self.kernel.group.nodes and node not in self.known:
            if not isinstance(node.op, View) or (isinstance(node.op, Pad) and node.op.fill != fill):
                return None
            (x,) = node.inputs
            conditions += [c for c in node.op.conditions(index, x.shape) if not proven(c)]
            index, node = node.op.source(index, x.shape), x
        first = offset_in_buffer(node, index) - lane(self.lanes)
        is_stored = node not in self.known and not is_literal(node) and node.dtype in (FLOAT16, FLOAT32)
        if not (is_stored and conditions) or has_lane((first, *conditions)):
            return None
        row, name = self.kernel.storage(node), self.name()
        padding = row.encode.format(spread(Value(literal(fill, node.dtype), 1), node.dtype, self.lanes), n=self.lanes)
        self.write(f"{row.storage}{self.lanes} {name} = {padding if fill or math.copysign(1, fill) < 0 else 0};")
        test = " & ".join(f"({self.kernel.text(condition)} >= 0)" for condition in conditions)
        self.write(f"if ({test}) {name} = {self._stored_vector(node, first)};")
        return self.define(node.dtype, self.lanes, row.decode.format(name, n=self.lanes))

    def _store(self, node: Tensor, offset: Dim, text: str) -> None:
        pointer, first = self.kernel.pointer(node), offset - lane(self.lanes)
        storage = self.kernel.storage(node).storage + suffix(self.lanes)
        if self.lanes == 1:
            self.write(f"{pointer}[{self.kernel.text(offset)}] = {text};")
        elif LANE in names(first):
            self.kernel.split_stores += 1
            name = self.name()
            self.write(f"const {storage} {name} = {text};")
            for i in range(0 if self.kernel.is_trial else self.lanes):
                self.write(f"{pointer}[{self.kernel.text(_at_lane(offset, i))}] = {name}.s{i:x};")
        elif multiple_of(first, self.lanes):
            self.write(f"*(global {storage} *)({pointer} + ({self.kernel.text(first)})) = {text};")
        else:
            self.write(f"vstore{self.lanes}({text}, 0, {pointer} + ({self.kernel.text(first)}));")

    def _choose(self, node: Tensor, index: Shape, choices: list[Choice], fill: float) -> Value:
        """The first choice whose conditions hold. The others are not computed: their addresses are out of range."""
        live: list[Choice] = []
        for conditions, x, source in choices:
            if not any(proven(-condition - 1) for condition in conditions):
                # Dividing keeps the sign, and drops the lane from a condition that a whole vector shares.
                open_ = [divide(c, self.lanes)[0] if LANE in names(c) else c for c in conditions if not proven(c)]
                live.append((open_, x, source))
                if not open_:
                    break
        if live and not live[0][0]:
            return self.value(*live[0][1:])
        if any(LANE in names(condition) for conditions, _, _ in live for condition in conditions):
            return self.each_lane(node, index)
        lanes, name = self.lanes_at(index), self.name()
        self.write(f"{c_type(node.dtype, lanes)} {name} = {literal(fill, node.dtype)};")
        for number, (conditions, x, source) in enumerate(live):
            test = " && ".join(f"{self.kernel.text(condition)} >= 0" for condition in conditions)
            with self.nested(("else " if number > 0 else "") + (f"if ({test}) " if test else "")):
                self.write(f"{name} = {self.vector(x, source, lanes)};")
        return Value(name, lanes)

    def each_lane(self, node: Tensor, index: Shape, *, split: bool = True) -> Value:
        if split:
            self.kernel.split_loads += 1
        if self.kernel.is_trial:
            return Value("", self.lanes)
        parts = [self.value(node, tuple(_at_lane(i, number) for i in index)).text for number in range(self.lanes)]
        return self.define(node.dtype, self.lanes, f"({c_type(node.dtype, self.lanes)})({', '.join(parts)})")

    def define(self, dtype: DType, lanes: int, text: str) -> Value:
        name = self.name()
        self.write(f"const {c_type(dtype, lanes)} {name} = {text};")
        return Value(name, lanes)

    def name(self) -> str:
        """A fresh name. Each is declared on the next line that is written, so the line's number will do."""
        return f"t{len(self._lines)}"

    @contextmanager
    def nested(self, opening: str) -> Iterator[None]:
        self.write(opening + "{")
        self._values = self._values.new_child()
        yield
        self._values = self._values.parents
        self.write("}")


def _is_number(node: Tensor) -> bool:
    return is_literal(node) and node.value is not None and not math.isnan(node.value.item())


def _is_real(node: Tensor) -> bool:
    return element(node.dtype).compute == "float"


def has_lane(index: Shape) -> bool:
    return any(LANE in names(position) for position in index)


def _at_lane(value: Dim, number: int) -> Dim:
    return substitute(value, lambda atom: number if atom.key == LANE else None)
