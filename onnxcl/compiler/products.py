"""Turn matrix products into contractions: pick a tile, pack the weights, and copy where a run is broken."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from onnxcl.codegen.contraction import find_run, find_vector, has_overlaps, has_vectors, tile_count
from onnxcl.codegen.group import read_spread
from onnxcl.codegen.tile_rules import choose_parts, choose_tile, is_grouped, prefers_halves
from onnxcl.graph.contractions import Contract, Reading
from onnxcl.graph.dims import Dim, assume, ceil_div, hint, multiple_of, product, same
from onnxcl.graph.dtypes import FLOAT16, FLOAT32, fits_float16, widened
from onnxcl.graph.halves import common_half
from onnxcl.graph.indexing import MOST_SPREAD
from onnxcl.graph.primitives import Constant, Copy, Input, broadcast_shapes
from onnxcl.graph.quantized import Dequantize
from onnxcl.graph.recurrence import Slot
from onnxcl.graph.tensor import Tensor, constant
from onnxcl.graph.tiles import PLAIN_UNITS, Precision, Problem
from onnxcl.graph.views import Pad, View
from onnxcl.plan.plan import SPLIT_TILES
from onnxcl.plan.target import Target

_MANY_ROWS = 96
_UNPACKING = 256  # rows of a product that repay unpacking its weights into memory
_VIEW_DEPTH = 24  # views that a contraction sees through
_CHUNK = {"fp32": 1, "tf32": 4, "fp16": 8}  # elements: tensor cores are fed 16 aligned bytes at a time
_MOST_PARTS = 256  # of a split sum
_STRIP, _STRIDED_RUN = 16, 64  # floats in a cache line, and the most terms in a run that is not contiguous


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
    if not is_tiled(rows, right, target):
        return (a.reshape((count, rows, run, 1)).widen() * right.widen()).sum(2, keepdims=True)
    operands, left = operands_for(a, right, target), a.reshape((count, rows, 1, run))
    if _is_transposed(left):
        if target.backend == "cpu":
            return _by_strided_runs(a, right, target)
        if operands == "fp16" and common_half(left):
            operands = "tf32"  # which holds halves exactly, and which tensor cores can read across
        if operands == "fp32" or (operands == "tf32" and _lies_across(left, 1) and _lies_across(right, 3)):
            return contract_in_parts(left, right, operands, "across", target)
        if has_overlaps(left):  # a copy for tensor cores would spell out overlapping windows
            return contract_in_parts(left, right, "fp32", "across", target)
    left = addressable(a, lambda x: x.reshape((count, rows, 1, x.shape[-1])), operands, target)
    return contract_in_parts(left, right, operands, "along", target)


def _by_strided_runs(a: Tensor, right: Tensor, target: Target) -> Tensor:
    """A transposed left side on a CPU, which takes it one number at a time anyway: a run need only be evenly spaced."""
    a, (count, _, run, columns) = _in_strips(a), right.shape
    rows = product(a.shape[:-1]) if same(count, 1) else a.shape[-2]
    for length in range(_STRIDED_RUN, 0, -1):
        if not multiple_of(run, length):
            continue
        left = a.reshape((count, rows, run // length, length))
        if find_run(left) is not None:
            right = right.reshape((count, run // length, length, columns))
            return contract_in_parts(left, right, "fp32", "along", target)
    return contract_in_parts(Tensor.make(Copy(), a).reshape((count, rows, 1, run)), right, "fp32", "along", target)


def is_tiled(rows: Dim, right: Tensor, target: Target) -> bool:
    """Whether a product earns a tile. The rest are sums of elementwise products, which suit every type."""
    if widened(right.dtype) != FLOAT32 or (isinstance(right.shape[-1], int) and right.shape[-1] < 4):
        return False
    # A matrix-vector product reads each weight once, so packing pays only if it is done beforehand, and on a CPU.
    return not (isinstance(rows, int) and rows < 4) or (right.value is not None and target.backend == "cpu")


def operands_for(left: Tensor, right: Tensor, target: Target) -> Precision:
    """What tensor cores would multiply a product's sides as; "fp32" where they have no part."""
    if not target.units:
        return "fp32"
    if common_half(left, right) == "fp16":
        return "fp16"
    precision = "tf32" if target.options.precision == "bf16" else target.options.precision
    if isinstance(right.base.op, Dequantize) and (
        precision == "fp32" or hint(left.size) < _UNPACKING * hint(left.shape[-1])
    ):
        return "fp32"  # tensor cores need an unpacked copy
    if right.dtype == FLOAT16:  # what such a model computes on the way may be beyond a half's range
        return "fp16" if precision == "fp16" else "tf32"
    weights = (x.base.value for x in (left, right) if x.base.value is not None)
    overflows = precision == "fp16" and not all(map(fits_float16, weights))
    return precision if right.dtype == FLOAT32 and not overflows else "fp32"


def _is_transposed(left: Tensor) -> bool:
    """Whether a left side lies across its rows, which is how a gradient of weights meets its input."""
    return left.dtype == FLOAT32 and is_shallow(left) and has_vectors(left, 1) and not _is_addressable(left, "fp32")


def _lies_across(side: Tensor, axis: int) -> bool:
    """Whether tensor cores can be fed vectors along `axis` straight from memory."""
    vector = find_vector(side, axis) if is_shallow(side) and _may_narrow(side) else None
    return vector is not None and vector.is_plain


def _may_narrow(x: Tensor) -> bool:
    """The caller's array, or a loop's, is not ours to narrow."""
    return not (isinstance(x.base.op, Input | Slot) and x.base.dtype == FLOAT32)


def _in_strips(x: Tensor) -> Tensor:
    """The same views of a copy that holds any padding, and has the rows of one cache line for each term."""
    views, source = list[View](), x.move_axis(-1, -2)
    while hint(source.size) > hint(x.base.size) and isinstance(source.op, View) and not isinstance(source.op, Pad):
        views.append(source.op)  # overlapping windows stay views
        (source,) = source.inputs
    channels = source.shape[-1]
    strip = _STRIP if multiple_of(channels, _STRIP) else channels
    strips = source.reshape((*source.shape[:-1], channels // strip, strip)).move_axis(-2, 0)
    x = Tensor.make(Copy(), strips).move_axis(0, -2).reshape(source.shape)
    for op in reversed(views):
        x = Tensor.make(op, x)
    return x.move_axis(-1, -2)


def addressable(x: Tensor, view: Callable[[Tensor], Tensor], operands: Precision, target: Target) -> Tensor:
    """`view(x)`, of `x` as it is if the template can address that, and otherwise of a copy."""
    x = (x.widen() if target.backend == "cpu" or operands == "tf32" else x).pad_to_multiple(-1, _CHUNK[operands])
    for left in (view(x), view(Tensor.make(Copy(), x))):
        if _is_addressable(left, operands):
            return left
    return Tensor.make(Copy(), left)


def is_shallow(x: Tensor) -> bool:
    """Whether `x` is a few views of something that can be in memory."""
    depth, spread = 0, 1
    while isinstance(x.op, View):
        x, depth, spread = x.inputs[0], depth + 1, spread * read_spread(x)
    return depth <= _VIEW_DEPTH and spread <= MOST_SPREAD and not (isinstance(x.op, Constant) and x.value is None)


def _is_addressable(left: Tensor, operands: Precision) -> bool:
    if operands != "fp32" and not _may_narrow(left):
        return False
    run = find_run(left) if is_shallow(left) else None
    if run is None or (operands != "fp32" and not run.is_separable):
        return False
    return run.stride == 1 and multiple_of(run.offset, _CHUNK[operands])


def contract_in_parts(left: Tensor, right: Tensor, operands: Precision, reading: Reading, target: Target) -> Tensor:
    """[batch, rows, taps, run] by [batch, taps, run, columns]. A long sum for a small result is split into a batch."""
    right = right.widen() if operands == "tf32" else right
    right = right.pad_to_multiple(2, _CHUNK[operands] if reading == "along" else 1)
    (batch, taps, run, columns), rows = right.shape, left.shape[1]
    by_run, parts = same(taps, 1), 1
    if right.value is None:
        whole, unit = (run, 32) if by_run else (taps, 1)
        divisors = [count for count in range(2, _MOST_PARTS + 1) if multiple_of(whole, count * unit)]
        parts = choose_parts(problem_of(left, right, operands, reading, target), divisors, target)
    if parts == 1:
        return _contract(left, right, operands, reading, target)
    each = (1, run // parts) if by_run else (taps // parts, run)
    left = left.reshape((batch, rows, parts, *each)).move_axis(2, 1).reshape((batch * parts, rows, *each))
    sums = _contract(left, right.reshape((batch * parts, *each, columns)), operands, reading, target)
    return sums.reshape((batch, parts, rows, columns)).sum(1)


def problem_of(left: Tensor, right: Tensor, operands: Precision, reading: Reading, target: Target) -> Problem:
    (batch, taps, run, columns), rows = right.shape, left.shape[1]
    if (target.backend == "cpu" or target.keeps_cache) and not isinstance(rows, int):
        rows = max(hint(rows), _MANY_ROWS)  # one plan serves every size there, and a tile for few rows is slow on many
    return Problem(hint(batch), hint(rows), hint(columns), hint(taps), hint(run), operands, reading == "across")


def _contract(left: Tensor, right: Tensor, operands: Precision, reading: Reading, target: Target) -> Tensor:
    batch, taps, run, columns = right.shape
    problem = problem_of(left, right, operands, reading, target)
    if operands == "fp32" and (found := in_halves(problem, left, right, target)):
        return _in_halves(left, right, *found)
    tile = choose_tile(problem, target)
    if operands != "fp32" and tile.split_k > 1:
        assume(SPLIT_TILES - tile_count((batch, left.shape[1], columns), tile))
    if operands != "fp32" and problem.transposed:
        return Tensor.make(Contract(problem, tile, columns, "across", is_grouped(problem, target)), left, right)
    if operands == "fp32":
        left, right = left.pad_to_multiple(3, tile.depth), right.pad_to_multiple(2, tile.depth)
        if target.backend == "gpu" and (way := _unpacked_reading(right)):
            return Tensor.make(Contract(problem, tile, columns, way), left, right)
    else:
        right = right.reshape((batch, 1, taps * run, columns)).pad_to_multiple(2, tile.depth)
        right = right.reshape((batch, ceil_div(taps * run, tile.depth), tile.depth, columns))
    right = right.pad_to_multiple(3, tile.columns)
    panels = right.reshape((*right.shape[:3], ceil_div(columns, tile.columns), tile.columns))
    packed = panels.permute((0, 3, 1, 2, 4) if operands == "fp32" else (0, 3, 1, 4, 2))
    if packed.value is None:
        packed = Tensor.make(Copy(), packed)
    is_finite = problem.taps > 1 and packed.value is not None and bool(np.isfinite(packed.value).all())
    return Tensor.make(Contract(problem, tile, columns, has_finite_weights=is_finite), left, packed)


def _unpacked_reading(right: Tensor) -> Reading | None:
    """A computed right side passes through a GPU's local memory, which can pack it on the way."""
    if right.base.value is not None or not is_shallow(right):
        return None
    return "across" if has_vectors(right, 3) else "along" if has_vectors(right, 2) else None


def in_halves(problem: Problem, left: Tensor, right: Tensor, target: Target) -> tuple[Problem, Target] | None:
    """The product for the portable templates in 16 bits, where that is allowed and quicker, with what they may use.

    A precision allows it for weights. A float16 model does not: what it computes may be beyond a half's range.
    """
    if target.units or target.backend == "cpu":
        return None
    half, precision = common_half(left, right), target.options.precision
    if half is not None:  # sums of halves would round it further
        target = replace(target, features=target.features._replace(has_half=False))
    elif right.value is not None and (precision == "bf16" or (precision == "fp16" and fits_float16(right.value))):
        half = precision
    return (problem._replace(operands=half), target) if half and prefers_halves(problem, half, target) else None


def _in_halves(left: Tensor, right: Tensor, problem: Problem, target: Target) -> Tensor:
    tile, (batch, taps, _, columns) = choose_tile(problem, target), right.shape
    scales = None
    if tile.unit in PLAIN_UNITS:
        # A small product would vanish as a half. So each column is scaled by a power of two, to below 1.
        _, exponents = np.frexp(np.abs(right.numpy()).max((1, 2), keepdims=True).astype(FLOAT32))
        scales = np.ldexp(np.float32(1), exponents)
        right = constant(right.numpy().astype(FLOAT32) / scales)
    left, right = left.pad_to_multiple(3, tile.depth), right.pad_to_multiple(2, tile.depth)
    if way := _unpacked_reading(right):
        return Tensor.make(Contract(problem, tile, columns, way), left, right)
    right = right.pad_to_multiple(3, tile.columns)
    panels = ceil_div(columns, tile.columns)
    if scales is None:
        steps = right.reshape((batch, taps * right.shape[2] // tile.depth, tile.depth, panels, tile.columns))
        packed = steps.permute((0, 3, 1, 4, 2))
        packed = Tensor.make(Copy(), packed) if packed.value is None else packed
        return Tensor.make(Contract(problem, tile, columns), left, packed)
    packed = right.reshape((*right.shape[:3], panels, tile.columns)).permute((0, 3, 1, 2, 4))
    return Tensor.make(Contract(problem, tile, columns), left, packed) * constant(scales[:, 0])
