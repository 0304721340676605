"""The tiled matrix product that every matmul and convolution becomes."""

import math
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from onnxcl.codegen.block import LANE, Block, lane
from onnxcl.codegen.cost_model import is_brief
from onnxcl.codegen.group import Group, Setting, offset_in_buffer
from onnxcl.codegen.kernel import COUNTERS, Kernel, Rendered, Workspace
from onnxcl.codegen.scalars import Value, c_type, suffix
from onnxcl.graph.contractions import Contract
from onnxcl.graph.dims import (
    Dim,
    Shape,
    ceil_div,
    divide,
    hint,
    index_symbol,
    multiple_of,
    names,
    proven,
    same,
    smaller,
    substitute,
    terms,
)
from onnxcl.graph.dtypes import ELEMENTS
from onnxcl.graph.halves import TYPE_NAMES
from onnxcl.graph.tensor import Tensor, constant
from onnxcl.graph.tiles import FMA, PLAIN_UNITS, SUB_GROUP, Tile
from onnxcl.graph.views import Pad, View
from onnxcl.plan.target import Target

_AXES = {"left": ("g", "m", "tap", "k"), "right": ("g", "tap", "k", "n")}
_FEW_BANDS = 48  # up to here, a CPU would notice waiting for each panel of weights once
_TASK = 2**19  # weights, counted for each band, that are worth handing a core as one more task
_STREAMS = 4
_LONG_RUN = 64
_LINE = 16  # floats in a cache line
_QUAD = 4  # floats that a GPU's work-item loads at once


class Run(NamedTuple):
    """Where a run starts. It is all zeros unless every condition is at least zero."""

    memory: Tensor
    offset: Dim
    conditions: list[Dim]
    stride: int  # between its elements; only a CPU's template takes other than 1

    @property
    def first_offset(self) -> Dim:
        return substitute(self.offset, lambda atom: 0 if atom.key == "tap" else None)

    @property
    def is_separable(self) -> bool:
        """Whether a tap lies equally far from the first in every row, as it does not in an image that is upsampled."""
        return names(self.offset - self.first_offset).isdisjoint(("g", "m"))


def find_run(left: Tensor) -> Run | None:
    """The run at (g, m, tap) of a contraction's left side, if the views show it to be evenly spaced."""
    step = index_symbol("k", left.shape[3])
    index, node, conditions = (*_position(left), step), left, list[Dim]()
    while isinstance(node.op, View):
        (source,) = node.inputs
        if isinstance(node.op, Pad) and node.op.fill != 0:
            return None
        conditions += [c for c in node.op.conditions(index, source.shape) if not proven(c)]
        index, node = node.op.source(index, source.shape), source
    offset = offset_in_buffer(node, index)
    stride = terms(offset).get(next(iter(terms(step))), 0) if names(step) else 1
    offset -= step * stride
    if stride < 1 or any("k" in names(value) for value in (offset, *conditions)):
        return None
    if conditions and (names(left.shape[3]) or stride > 1):  # padding is read from one fixed, contiguous run of zeros
        return None
    return Run(node, offset, conditions, stride)


class Vector(NamedTuple):
    """Where four neighbours lie. They are padding unless every condition is at least zero."""

    memory: Tensor
    offset: Dim
    conditions: list[Dim]
    is_plain: bool  # whether it is aligned, and any padding is zeros


def find_vector(x: Tensor, axis: int, variables: tuple[str, ...] = ("a", "b", "c", "d")) -> Vector | None:
    """None unless the views of a contraction's side keep each four neighbours along `axis` together."""
    if not multiple_of(x.shape[axis], _QUAD):
        return None
    index, conditions, has_zeros = _vector_index(x, variables, axis), list[Dim](), True
    while isinstance(x.op, View):
        (source,) = x.inputs
        has_zeros &= not isinstance(x.op, Pad) or x.op.fill == 0
        open_ = (c for c in x.op.conditions(index, source.shape) if not proven(c))
        conditions += [divide(c, _QUAD)[0] if LANE in names(c) else c for c in open_]
        index, x = x.op.source(index, source.shape), source
    offset = offset_in_buffer(x, index) - lane(_QUAD)
    if any(LANE in names(value) for value in (offset, *conditions)):
        return None
    return Vector(x, offset, conditions, has_zeros and multiple_of(offset, _QUAD))


def has_vectors(x: Tensor, axis: int) -> bool:
    return find_vector(x, axis) is not None


def has_overlaps(x: Tensor) -> bool:
    """Whether a side reads its memory several times over, as the windows of an image do."""
    return hint(x.size) > 2 * hint(x.base.size)


def _vector_index(x: Tensor, variables: tuple[str, ...], axis: int) -> Shape:
    return tuple(
        index_symbol(name, divide(size, _QUAD)[0]) * _QUAD + lane(_QUAD) if n == axis else index_symbol(name, size)
        for n, (name, size) in enumerate(zip(variables, x.shape, strict=True))
    )


def _position(left: Tensor) -> Shape:
    return tuple(index_symbol(name, size) for name, size in zip(("g", "m", "tap"), left.shape, strict=False))


class Hooks:
    """What the templates call. They declare `g`, `m`, `tap`, and `k` and `n`, which count vectors."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        (self.anchor,) = kernel.group.anchors
        self.left, self.right = self.anchor.inputs
        assert isinstance(self.anchor.op, Contract)
        self.op = self.anchor.op

    @property
    def is_padded(self) -> bool:
        return bool(self._run.conditions)

    @property
    def skips_padding(self) -> bool:
        """Whether a tap that only meets padding may be left out. Zeros by an infinite weight would give NaN."""
        return self.is_padded and hint(self.left.shape[3]) >= _LONG_RUN and self.op.has_finite_weights

    @property
    def has_even_taps(self) -> bool:
        """Whether one offset leads from every row's first run to a tap's."""
        return not self.is_padded and self._run.is_separable and not same(self.left.shape[2], 1)

    @property
    def is_interleaved(self) -> bool:
        """Whether the products of the batch read the same cache lines, as a convolution's groups do."""
        batch, _, taps, run = self.left.shape
        if same(batch, 1) or same(taps, 1):
            return False
        (group,) = terms(index_symbol("g", batch))
        return terms(self._run.offset).get(group) == hint(run) * self.stride

    def first_run(self) -> str:
        return f"{self.image()} + ({self.row_offset()})"

    def zeros(self) -> str:
        return self.kernel.pointer(self._zeros)

    @property
    def has_overlaps(self) -> bool:
        return has_overlaps(self.left)

    @property
    def stride(self) -> int:
        return self._run.stride

    def image(self) -> str:
        return self.kernel.pointer(self._run.memory)

    def image_type(self) -> str:
        return self.kernel.storage(self._run.memory).storage

    def weights(self, lanes: int) -> str:
        """The right side, as a pointer to vectors."""
        return f"((global const {self.weight_type(lanes)} *){self.kernel.pointer(self.right)})"

    def weight_type(self, lanes: int) -> str:
        return self.kernel.storage(self.right).storage + suffix(lanes)

    def weight(self, stored: str, lanes: int) -> str:
        if self.op.integers == np.int16:  # no vector has more than 16 shorts
            halves = (
                f"as_uint{lanes // 2}(convert_short{lanes}(as_char{lanes}({stored}.{half})))" for half in ("lo", "hi")
            )
            whole = f"as_uint{lanes}(convert_short{2 * lanes}(as_char{2 * lanes}({stored})))"
            return whole if lanes < 16 else f"((uint16)({', '.join(halves)}))"
        return self.kernel.storage(self.right).decode.format(stored, n=lanes)

    def row_offset(self) -> str:
        """The part of a run's offset that all taps share."""
        return self.kernel.text(self._run.first_offset)

    def tap_offset(self) -> str:
        return self.kernel.text(self._run.offset - self._run.first_offset)

    def inside(self) -> str:
        """Whether row `m` reads the image at `tap`, rather than its padding."""
        return self._all(self._run.conditions)

    def run(self) -> str:
        """A pointer to the run of row `m` at `tap`."""
        address = f"{self.image()} + ({self.kernel.text(self._run.offset)})"
        return f"{self.inside()} ? {address} : {self.zeros()}" if self.is_padded else address

    def load(self, variable: str, side: str, counter: str) -> str:
        """Four floats of the "left" or the "right" side. The variable `counter` counts vectors, the others elements."""
        x, variables = getattr(self, side), _AXES[side]
        return str(Block(self.kernel, _QUAD).assign(variable, x, _vector_index(x, variables, variables.index(counter))))

    def halves(self, side: str, counter: str) -> str | None:
        """A side's 16-bit type, if its vectors can be fetched as they are stored, with no wait to convert them."""
        memory = getattr(self, side)
        if side == "left" or self.op.right:
            found = find_vector(memory, _AXES[side].index(counter), _AXES[side])
            if found is None or not found.is_plain or found.memory in self.kernel.group.nodes:
                return None
            memory = found.memory
        return next((name for name in TYPE_NAMES.values() if self.kernel.storage(memory) is ELEMENTS[name]), None)

    def load_halves(self, variable: str, side: str, counter: str) -> str:
        """Like `load`, into two words. A compiler would unpack a vector of shorts at once, and so wait for it."""
        pointer, offset, is_inside = self.vector(side, counter)
        return f"{variable} = 0;\nif ({is_inside}) {variable} = *(global const uint2 *)({pointer} + {offset});"

    def vector(self, side: str, counter: str) -> tuple[str, str, str]:
        """Where `load` would read: a pointer, an offset, and the condition that it is no padding."""
        found = find_vector(getattr(self, side), _AXES[side].index(counter), _AXES[side])
        assert found is not None
        return self.kernel.pointer(found.memory), f"({self.kernel.text(found.offset)})", self._all(found.conditions)

    def parts(self) -> str:
        """Room for each work-group's sums."""
        return self.kernel.pointer(self._parts)

    def counters(self) -> str:
        return self.kernel.pointer(COUNTERS)

    def store(self, value: str, lanes: int) -> str:
        """Finish and store vector `n` of row `m`."""
        column = index_symbol("n", divide(self.anchor.shape[2], lanes)[0]) * lanes + lane(lanes)
        block = Block(self.kernel, lanes, {self.anchor: Value(value, lanes)})
        return str(block.store(self.kernel.group.outputs, (*_position(self.left)[:2], column)))

    def _all(self, conditions: list[Dim]) -> str:
        return " & ".join(f"({self.kernel.text(condition)} >= 0)" for condition in conditions) or "1"

    @cached_property
    def _parts(self) -> Workspace:
        tile = self.op.tile
        return Workspace(tile_count(self.anchor.shape, tile) * tile.split_k * tile.rows * tile.columns)

    @cached_property
    def _run(self) -> Run:
        run = find_run(self.left)
        assert run is not None
        return run

    @cached_property
    def _zeros(self) -> Tensor:
        return constant(np.zeros(int(self.left.shape[3]), self.anchor.dtype))


def tile_count(shape: Shape, tile: Tile) -> Dim:
    batch, rows, columns = shape
    return batch * ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns)


def render_contraction(group: Group, setting: Setting) -> Rendered:
    kernel, target = Kernel(group, setting), setting.target
    hooks = Hooks(kernel)
    op, tile = hooks.op, hooks.op.tile
    batch, rows, taps, run = hooks.left.shape
    bands, tiles = ceil_div(rows, tile.rows), tile_count(hooks.anchor.shape, tile)
    if target.backend == "cpu":
        work = batch * bands * op.columns * taps * run
        groups, items = smaller(tiles, target.cores * ceil_div(work, target.cores * _TASK)), 1
        template, own = "cpu/contraction", _cpu_variables(hooks, bands, target)
    elif not target.is_on_unit(tile):
        groups, items = tiles, target.work_items(tile)
        template, own = _portable_template(op, target)
    else:
        groups, items = tiles * tile.split_k, target.work_items(tile)
        name = "tensor_across" if op.problem.transposed else "tensor_cores"
        template, own = f"{target.unit_of(tile).folder}/{name}", _unit_variables(hooks, target)
    return kernel.render(
        template,
        groups,
        items,
        hooks=hooks,
        tile=tile,
        items=items,
        scalar=c_type(hooks.anchor.dtype),
        multiply_add="multiply_add" if op.integers is None else "dot_add",
        readings={"left": "across" if op.problem.transposed else "along", "right": op.right},
        batch=batch,
        rows=rows,
        columns=op.columns,
        taps=taps,
        run=run,
        bands=bands,
        panels=ceil_div(op.columns, tile.columns),
        overhangs=not multiple_of(op.columns, tile.columns),
        ragged=not same(divide(op.columns, own.get("stored", own["lanes"]))[1], 0),
        **own,
    )


def _cpu_variables(hooks: Hooks, bands: Dim, target: Target) -> dict[str, Any]:
    op, (_, _, taps, run) = hooks.op, hooks.left.shape
    stored = target.lanes
    if hooks.kernel.group.is_heavy and op.tile.columns % _LINE == 0 and multiple_of(op.columns, _LINE):
        stored = _LINE
    elif hint(op.columns) < 4 * stored:  # with so few, those that fill no vector would take most of the time
        stored = next((n for n in (16, 8, 4) if n <= stored and multiple_of(op.columns, n)), stored)
    is_from_memory = 4 * hint(hooks.right.size) > 2 * target.cpu_costs.cache_bytes
    may_have_few_bands = not isinstance(bands, int) or 1 < bands <= _FEW_BANDS
    return {
        "lanes": target.lanes,
        "stored": stored,
        "few": _FEW_BANDS,
        "streams": _STREAMS if is_from_memory and same(bands, 1) and multiple_of(run, _STREAMS) else 1,
        "prefetches": math.ceil(op.tile.columns / (_LINE * hint(bands))) if may_have_few_bands else 0,
        # Panels that fit the cache together are all applied to a band of rows while that band is near.
        "block": max(1, target.cpu_costs.cache_bytes // (4 * hint(taps * run) * op.tile.columns)),
    }


def _portable_template(op: Contract, target: Target) -> tuple[str, dict[str, Any]]:
    tile, instruction = op.tile, target.features.instruction
    own: dict[str, Any] = {
        "lanes": _QUAD,
        "local_bytes": target.staged_bytes(tile),
        "halves": op.problem.operands == "fp16",
    }
    if tile.unit == FMA:
        return "gpu/contraction", own
    if tile.unit in PLAIN_UNITS:
        # The size is demanded also without broadcasts, or a compiler may take the widest, and spill.
        size = sub_groups.size if (sub_groups := target.features.sub_groups) else 0
        return "gpu/direct", own | {"broadcasts": tile.unit == SUB_GROUP, "sub_group_size": size}
    assert instruction is not None
    width = 0 if instruction.is_emulated else instruction.width
    if op.problem.operands == "bf16":
        own, instruction = own | {"half": "bfloat16"}, instruction._replace(call=instruction.bfloat16_call)
    return "gpu/matrix", {"half": "float16", **own, "instruction": instruction, "sub_group_size": width}


def _unit_variables(hooks: Hooks, target: Target) -> dict[str, Any]:
    op = hooks.op
    return {
        "lanes": 8 if op.problem.operands == "fp16" else 4,
        "local_bytes": target.staged_bytes(op.tile),
        "operands": op.problem.operands,
        "emulated": target.unit_of(op.tile).is_emulated,
        "steps": ceil_div(hooks.left.shape[3], op.tile.depth) if op.right else hooks.right.shape[2],
        # In a relay, weights need not wait for the step before.
        "is_early": hooks.right.value is not None and target.has_relays and is_brief(op.tile, op.problem, target),
    }
