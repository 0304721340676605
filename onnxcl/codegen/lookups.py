"""The nodes whose addresses depend on data. Every index that they come up with is in range, whatever the data."""

from contextlib import AbstractContextManager
from typing import Protocol

from onnxcl.codegen.kernel import Fault, Kernel
from onnxcl.codegen.scalars import Value, c_type, call, suffix, weighted_mean
from onnxcl.graph.contractions import JoinParts
from onnxcl.graph.dims import Shape, index_symbol
from onnxcl.graph.dtypes import element
from onnxcl.graph.primitives import Gather
from onnxcl.graph.searches import SortedScatter
from onnxcl.graph.tensor import Tensor
from onnxcl.graph.views import broadcast_index


class Block(Protocol):
    """What a lookup needs of the block that it is written into."""

    kernel: Kernel

    def write(self, line: str) -> None: ...
    def name(self) -> str: ...
    def nested(self, opening: str) -> AbstractContextManager[None]: ...
    def lanes_at(self, index: Shape) -> int: ...
    def value(self, node: Tensor, index: Shape) -> Value: ...
    def vector(self, node: Tensor, index: Shape, lanes: int) -> str: ...


def looked_up_axes(node: Tensor) -> slice:
    """The axes along which each element has a search of its own. Lanes can share one only along the others."""
    if isinstance(node.op, Gather):
        return slice(node.op.axis, node.op.axis + node.inputs[1].rank)
    return slice(1)


def look_up(block: Block, node: Tensor, index: Shape) -> Value:
    op = node.op
    if isinstance(op, SortedScatter):
        return _scatter(block, node, op, index)
    assert isinstance(op, Gather)
    return _gather(block, node, op, index)


def _gather(block: Block, node: Tensor, op: Gather, index: Shape) -> Value:
    (x, *indices), axes, picked = node.inputs, looked_up_axes(node), []
    for positions, size in zip(indices, x.shape[axes.start :], strict=False):
        given = block.value(positions, broadcast_index(index[axes], positions.shape)).text
        name, limit = block.name(), f"({block.kernel.text(size)})"
        too_low = f" || {given} < -{limit}" if element(positions.dtype).kind == "signed" else ""
        if op.is_safe:
            block.write(f"const idx {name} = {given};")
        else:
            block.write(f"idx {name} = 0;")
            block.write(f"if ({given} >= {limit}{too_low}) *{block.kernel.pointer(Fault(node))} = 1;")
            block.write(f"else {name} = (idx){given} + ((idx){given} < 0 ? {limit} : 0);")
        picked.append(index_symbol(name, size))
    return block.value(x, (*index[: axes.start], *picked, *index[axes.stop :]))


def join_parts(block: Block, node: Tensor, op: JoinParts, index: Shape) -> Value:
    """Each part's sums are scaled from its own greatest logit to the greatest of all."""
    (x,), (*batch, row, column), lanes = node.inputs, index, block.lanes_at(index)
    count, first, vector = x.shape[-3], x.shape[-1] - op.tail, f"float{suffix(lanes)}"
    n = block.name()
    block.write(f"float {n}_peak = -INFINITY, {n}_total = 0;")
    block.write(f"{vector} {n} = 0;")
    each = f"for (idx {n}_part = 0; {n}_part < {block.kernel.text(count)}; {n}_part++) "
    place = (*batch, index_symbol(f"{n}_part", count), row)
    block.write("#pragma unroll 8" if block.kernel.target.backend == "gpu" else "AS_WRITTEN")
    with block.nested(each):
        block.write(f"{n}_peak = fmax({n}_peak, {block.value(x, (*place, first)).text});")
    block.write(f"{n}_peak = {n}_peak == -INFINITY ? 0 : {n}_peak;")
    block.write("#pragma unroll 8" if block.kernel.target.backend == "gpu" else "AS_WRITTEN")
    with block.nested(each):
        peak, total = (block.value(x, (*place, first + number)).text for number in range(2))
        sums = block.vector(x, (*place, column), lanes)
        block.write(f"const float {n}_weight = own_exp({peak} - {n}_peak);")
        block.write(f"{n}_total += {n}_weight * {total};")
        block.write(f"{n} += {n}_weight * {sums};")
    block.write(f"{n} = {weighted_mean(n, f'{n}_total', op.zeros, lanes)};")
    return Value(n, lanes)


def _scatter(block: Block, node: Tensor, op: SortedScatter, index: Shape) -> Value:
    (x, rows, updates), text, lanes = node.inputs, block.kernel.text, block.lanes_at(index)
    start, count = block.vector(x, index, lanes), rows.shape[0]
    n = block.name()
    block.write(f"{c_type(node.dtype, lanes)} {n} = {start};")
    block.write(f"idx {n}_low = 0, {n}_high = {text(count)};")
    place = index_symbol(f"{n}_try", count)
    with block.nested(f"while ({n}_low < {n}_high) "):
        block.write(f"const idx {n}_try = ({n}_low + {n}_high) / 2;")
        row = block.value(rows, (place,)).text
        block.write(f"if ({row} < {text(index[0])}) {n}_low = {n}_try + 1; else {n}_high = {n}_try;")
    with block.nested(f"for (idx {n}_try = {n}_low; {n}_try < {text(count)}; {n}_try++) "):
        block.write(f"if ({block.value(rows, (place,)).text} != {text(index[0])}) break;")
        update = block.vector(updates, (place, index[1]), lanes)
        block.write(f"{n} = {call(op.function, [n, update], node.dtype, lanes) if op.function else update};")
    return Value(n, lanes)
