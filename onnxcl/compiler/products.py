"""Turn matmuls and convolutions into contractions: pick a tile, pack the weights, and copy where a run is broken."""

from __future__ import annotations

from collections.abc import Callable

from onnxcl.codegen.contraction import Contract, find_run
from onnxcl.codegen.tile_rules import choose_tile
from onnxcl.graph.dims import Dim, ceil_div, hint, multiple_of, product, same
from onnxcl.graph.dtypes import FLOAT16, FLOAT32, fits_float16, widened
from onnxcl.graph.primitives import Constant, Conv, Copy, Input, broadcast_shapes
from onnxcl.graph.recurrence import Slot
from onnxcl.graph.tensor import Tensor
from onnxcl.graph.views import View
from onnxcl.plan.target import Target
from onnxcl.plan.tiles import Precision, Problem

_SHORT_RUN = 8  # channels; with fewer, a tap has too little work to pay for its address
_MANY_ROWS = 96
_VIEW_DEPTH = 24  # views that a contraction sees through
_CHUNK = {"fp32": 1, "tf32": 4, "fp16": 8}  # elements: tensor cores are fed 16 aligned bytes at a time


def matmul(a: Tensor, b: Tensor, target: Target) -> Tensor:
    """The product's elements in the right order, in some shape and in the type that they are summed in."""
    (rows, run), columns = a.shape[-2:], b.shape[-1]
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    count: Dim = product(batch)
    if same(product(b.shape[:-2]), 1):
        count, rows = 1, count * rows
    else:
        b = b.broadcast_to((*batch, run, columns))
    a = a.broadcast_to((*batch, *a.shape[-2:]))
    right = b.reshape((count, 1, run, columns))
    if not _is_tiled(rows, right, target):
        return (a.reshape((count, rows, run, 1)).widen() * right.widen()).sum(2, keepdims=True)
    operands = operands_for(right, target)
    left = _left(a, lambda x: x.reshape((count, rows, 1, x.shape[-1])), operands, target)
    return _contract(left, right, operands, target)


def convolution(op: Conv, x: Tensor, weights: Tensor, target: Target) -> Tensor:
    """Likewise. The left side is a view of the image's windows."""
    *kernel, run, features = weights.shape
    taps, columns, space = product(kernel), features // op.groups, len(kernel)
    x = x.reshape((*x.shape[:-1], op.groups, run))

    def windows(image: Tensor) -> Tensor:
        """[N, *places, *kernel, groups, run]"""
        for axis in reversed(range(space)):
            image = image.window(axis + 1, kernel[axis], op.strides[axis], op.dilations[axis])
        end = 2 * space + 1
        return image.permute([0, *range(1, end, 2), *range(2, end, 2), end, end + 1])

    rows = product(windows(x).shape[: 1 + space])
    right = weights.reshape((taps, run, op.groups, columns)).permute((2, 0, 1, 3))
    if (op.groups > 1 and same(run, 1)) or not _is_tiled(rows, right, target):
        patches, factors = windows(x.widen()), weights.widen().reshape((*kernel, run, op.groups, columns))
        terms = patches.reshape((*patches.shape, 1)) * factors.move_axis(-2, -3)
        return terms.sum([*range(1 + space, 1 + 2 * space), -2], keepdims=True)

    operands = operands_for(right, target)
    if operands == "fp32" and op.groups == op.dilations[-1] == 1 and hint(run) < _SHORT_RUN:
        taps, right = product(kernel[:-1]), right.reshape((1, product(kernel[:-1]), kernel[-1] * run, columns))

    def as_left(image: Tensor) -> Tensor:
        # Where the taps were merged above, a whole row of a window is one run, once its padding is stored.
        length = right.shape[2] if operands == "fp32" else image.shape[-1]
        return windows(image).reshape((rows, taps, op.groups, length)).permute((2, 0, 1, 3))

    return _contract(_left(x, as_left, operands, target), right, operands, target).permute((1, 0, 2))


def _is_tiled(rows: Dim, right: Tensor, target: Target) -> bool:
    """Whether a product earns a tile. The rest are sums of elementwise products, which suit every type."""
    if widened(right.dtype) != FLOAT32 or (isinstance(right.shape[-1], int) and right.shape[-1] < 4):
        return False
    # A matrix-vector product reads each weight once, so packing pays only if it is done beforehand, and on a CPU.
    return not (isinstance(rows, int) and rows < 4) or (right.value is not None and target.skeleton == "cpu")


def operands_for(right: Tensor, target: Target) -> Precision:
    """What tensor cores would multiply a product's sides as; "fp32" where they have no part."""
    if not target.units:
        return "fp32"
    if right.dtype == FLOAT16:
        return "fp16"
    precision = target.options.precision
    overflows = precision == "fp16" and right.value is not None and not fits_float16(right.value)
    return precision if right.dtype == FLOAT32 and not overflows else "fp32"


def _left(x: Tensor, view: Callable[[Tensor], Tensor], operands: Precision, target: Target) -> Tensor:
    """`view(x)`, of `x` as it is if the template can address that, and otherwise of a copy."""
    x = (x.widen() if target.skeleton == "cpu" else x).pad_to_multiple(-1, _CHUNK[operands])
    for left in (view(x), view(Tensor.make(Copy(), x))):
        if _is_addressable(left, operands):
            return left
    return Tensor.make(Copy(), left)


def _is_addressable(left: Tensor, operands: Precision) -> bool:
    node, depth = left, 0
    while isinstance(node.op, View):
        node, depth = node.inputs[0], depth + 1
    if depth > _VIEW_DEPTH or (isinstance(node.op, Constant) and node.value is None):
        return False
    if operands != "fp32" and isinstance(node.op, Input | Slot) and node.dtype == FLOAT32:
        return False  # the caller's array, or a loop's, is not ours to narrow
    run = find_run(left)
    return run is not None and multiple_of(run.offset, _CHUNK[operands])


def _contract(left: Tensor, right: Tensor, operands: Precision, target: Target) -> Tensor:
    """[batch, rows, taps, run] by [batch, taps, run, columns]."""
    right = right.pad_to_multiple(2, _CHUNK[operands])
    batch, taps, run, columns = right.shape
    rows = left.shape[1]
    if target.skeleton == "cpu" and not isinstance(rows, int):
        rows = max(hint(rows), _MANY_ROWS)  # one plan serves every size there, and a tile for few rows is slow on many
    problem = Problem(hint(batch), hint(rows), hint(columns), hint(taps), hint(run), operands)
    tile = choose_tile(problem, target)
    if operands == "fp32":
        left, right = left.pad_to_multiple(3, tile.depth), right.pad_to_multiple(2, tile.depth)
    else:
        right = right.reshape((batch, 1, taps * run, columns)).pad_to_multiple(2, tile.depth)
        right = right.reshape((batch, ceil_div(taps * run, tile.depth), tile.depth, columns))
    right = right.pad_to_multiple(3, tile.columns)
    panels = right.reshape((*right.shape[:3], ceil_div(columns, tile.columns), tile.columns))
    packed = panels.permute((0, 3, 1, 2, 4) if operands == "fp32" else (0, 3, 1, 4, 2))
    if packed.value is None:
        packed = Tensor.make(Copy(), packed)
    return Tensor.make(Contract(problem, tile, columns), left, packed)
