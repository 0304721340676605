"""Kernels made of plain loops: elementwise work, copies, gathers, and reductions with what follows from them.

The axes that a reduction keeps are rows, and those that it folds are columns. Elementwise work is all rows.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from onnxcl.codegen.block import Block, lane
from onnxcl.codegen.group import Group, Setting
from onnxcl.codegen.kernel import Kernel, Rendered
from onnxcl.codegen.scalars import Value, c_type, call, literal
from onnxcl.graph.dims import Dim, Shape, ceil_div, divide, hint, index_symbol, multiple_of, product, same, smaller
from onnxcl.graph.indexing import unflatten
from onnxcl.graph.primitives import Reduce
from onnxcl.plan.target import Target

_CPU_CHUNK = 2048  # elements that a CPU takes at a time, to pay for working out where they are
_CPU_SHARE = 16384  # elements that are worth waking another core for
_GPU_THREADS = 512  # work-items that keep one of a GPU's cores busy


@dataclass(frozen=True)
class Walk:
    """A way through a shape: a loop for each of the first `lead` axes, and the rest as a run of vectors and a tail."""

    prefix: str
    shape: Shape
    lead: int
    lanes: int

    @property
    def loops(self) -> list[tuple[str, Dim]]:
        return [
            (f"{self.prefix}{axis}", size) for axis, size in enumerate(self.shape[: self.lead]) if not same(size, 1)
        ]

    @property
    def lines(self) -> Dim:
        return product(self.shape[: self.lead])

    @property
    def vectors(self) -> Dim:
        return divide(product(self.shape[self.lead :]), self.lanes)[0]

    @property
    def tail(self) -> Dim:
        return divide(product(self.shape[self.lead :]), self.lanes)[1]

    @property
    def widths(self) -> list[int]:
        """The lanes of the body and, where there is one, of the tail."""
        return [self.lanes] if same(self.tail, 0) else [self.lanes, 1]

    @property
    def is_short(self) -> bool:
        """Whether the loops are worth unrolling, as those over a pooling window are."""
        size = product(self.shape)
        return isinstance(size, int) and size <= 9

    def count(self, lanes: int) -> Dim:
        return self.vectors if lanes == self.lanes else self.tail

    def index(self, lanes: int) -> Shape:
        """The position that the loop variables stand for, in the body or in the tail."""
        step = index_symbol(self.prefix, self.count(lanes))
        offset = step * lanes + lane(lanes) if lanes == self.lanes else self.vectors * self.lanes + step
        leading = (index_symbol(f"{self.prefix}{axis}", size) for axis, size in enumerate(self.shape[: self.lead]))
        return (*leading, *unflatten(offset, self.shape[self.lead :]))

    def place(self, line: str, lines: Dim) -> list[tuple[str, Dim]]:
        """The leading loops' variables, given the variable `line` that counts through them all."""
        index = unflatten(index_symbol(line, lines), tuple(size for _, size in self.loops))
        return [(name, position) for (name, _), position in zip(self.loops, index, strict=True)]


class Hooks:
    """What the templates call. `row` and `column` are the lanes that each walk has at that point in the text."""

    def __init__(self, kernel: Kernel, rows: Walk, columns: Walk) -> None:
        self.kernel, self.rows, self.columns = kernel, rows, columns
        self.reductions = kernel.group.anchors
        outputs = kernel.group.outputs
        self.full = [x for x in outputs if self.reductions and not same(x.size, self.reductions[0].size)]
        self.kept = [x for x in outputs if x not in self.full]

    def type(self, number: int, lanes: int) -> str:
        return c_type(self.reductions[number].dtype, lanes)

    def start(self, number: int) -> str:
        dtype = self.reductions[number].dtype
        return literal(self._op(number).from_nothing(dtype), dtype)

    def combine(self, number: int, a: str, b: str, lanes: int) -> str:
        return call(self._op(number).function, [a, b], self.reductions[number].dtype, lanes)

    def accumulate(self, number: int, variable: str, row: int, column: int) -> str:
        (x,) = self.reductions[number].inputs
        block = self._block(row, column, number)
        return str(block.accumulate(variable, self._op(number).function, x, self._index(row, column)))

    def store_kept(self, row: int) -> str:
        return str(self._block(row, 1, len(self.reductions)).store(self.kept, self.rows.index(row)))

    def store_full(self, row: int, column: int) -> str:
        return str(self._block(row, column, len(self.reductions)).store(self.full, self._index(row, column)))

    def _op(self, number: int) -> Reduce:
        op = self.reductions[number].op
        assert isinstance(op, Reduce)
        return op

    def _index(self, row: int, column: int) -> Shape:
        return tuple(a + b for a, b in zip(self.rows.index(row), self.columns.index(column), strict=True))

    def _block(self, row: int, column: int, finished: int) -> Block:
        known = {node: Value(f"total{number}", row) for number, node in enumerate(self.reductions[:finished])}
        return Block(self.kernel, max(row, column), known)


def render_loops(group: Group, setting: Setting) -> Rendered:
    rows, columns = _choose_walks(group, setting)
    kernel, target = Kernel(group, setting), setting.target
    context = {"hooks": Hooks(kernel, rows, columns), "rows": rows, "columns": columns}
    folded = product(columns.shape)
    if target.skeleton == "cpu":
        chunk = max(1, _CPU_CHUNK // (hint(folded) * rows.lanes))
        chunks = ceil_div(rows.vectors + len(rows.widths) - 1, chunk)
        shares = smaller(rows.lines * chunks, ceil_div(product(rows.shape) * folded, _CPU_SHARE))
        return kernel.render("loops", shares, 1, chunk=chunk, chunks=chunks, **context)
    chunks = rows.vectors + len(rows.widths) - 1
    items, size = rows.lines * chunks, min(target.group_size, 256)
    team = _team(rows, columns, size, target)
    # Neighbouring work-items must touch neighbouring memory: a team is side by side only if its columns are.
    stride = size // team if _rows_are_innermost(rows, columns) else 1
    return kernel.render(
        "loops", ceil_div(items, size // team), size, chunks=chunks, team=team, stride=stride, size=size, **context
    )


def _rows_are_innermost(rows: Walk, columns: Walk) -> bool:
    if rows.lanes != columns.lanes:
        return rows.lanes > 1
    return not same(product(rows.shape[columns.lead :]), 1)


def _team(rows: Walk, columns: Walk, size: int, target: Target) -> int:
    """How many work-items share a row. They meet at barriers, so the rows cannot have a tail."""
    steps, items = hint(columns.lines * columns.vectors), hint(rows.lines * rows.vectors)
    if len(rows.widths) > 1 or steps < 16:
        return 1
    along = not _rows_are_innermost(rows, columns)
    team, most = 1, size if along else max(size // min(8, 1 << (items - 1).bit_length()), 1)
    while team < most and 2 * team <= steps:
        if items * team >= target.cores * _GPU_THREADS and not (along and (team < 32 or 8 * team < steps)):
            break
        team *= 2
    return team


def _choose_walks(group: Group, setting: Setting) -> tuple[Walk, Walk]:
    """The widest vectors, along the longest runs, that the kernel's loads and stores all suit."""
    rows = (group.anchors or group.outputs)[0].shape
    full = group.anchors[0].inputs[0].shape if group.anchors else rows
    columns = tuple(1 if same(kept, size) else size for kept, size in zip(rows, full, strict=True))
    plain_rows, plain_columns = (_scalar_walk(prefix, shape) for prefix, shape in (("r", rows), ("c", columns)))
    # A GPU's widest load is 16 bytes, which is 8 halves.
    halves = all(setting.storage(x).item_bytes <= 2 for x in group.outputs)
    widest = 8 if setting.target.skeleton == "gpu" and halves else setting.target.lanes
    candidates = [
        *((walk, plain_columns) for walk in _vector_walks(plain_rows, widest)),
        *((plain_rows, walk) for walk in _vector_walks(plain_columns, widest)),
    ]
    for row_walk, column_walk in candidates:
        trial = Kernel(group, setting)
        hooks, lanes = Hooks(trial, row_walk, column_walk), (row_walk.lanes, column_walk.lanes)
        for number in range(len(group.anchors)):
            hooks.accumulate(number, "", *lanes)
        hooks.store_kept(lanes[0])
        hooks.store_full(*lanes)
        walk, plain = (row_walk, plain_rows) if row_walk.lanes > 1 else (column_walk, plain_columns)
        if not trial.splits and (walk.prefix not in trial.divided or walk.lead == plain.lead):
            return row_walk, column_walk
    return plain_rows, plain_columns


def _scalar_walk(prefix: str, shape: Shape) -> Walk:
    return Walk(prefix, shape, max((axis for axis, size in enumerate(shape) if not same(size, 1)), default=0), 1)


def _vector_walks(plain: Walk, widest: int) -> Iterator[Walk]:
    for lead in range(plain.lead + 1):
        if same(plain.shape[lead : lead + 1], (1,)):
            continue
        run = product(plain.shape[lead:])
        fitting = [lanes for lanes in (16, 8, 4) if lanes <= min(widest, hint(run))]
        # On a short run, a narrower vector that leaves no tail beats a wide one that does.
        for lanes in sorted(fitting, key=lambda lanes: hint(run) < 8 * lanes and not multiple_of(run, lanes)):
            yield Walk(plain.prefix, plain.shape, lead, lanes)
