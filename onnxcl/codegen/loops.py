"""Kernels made of plain loops: elementwise work, copies, gathers, and reductions with what follows from them.

The axes that a reduction keeps are rows, and those that it folds are columns. Elementwise work is all rows.
"""

from dataclasses import replace

import numpy as np

from onnxcl.codegen.block import Block
from onnxcl.codegen.group import Group, Setting
from onnxcl.codegen.kernel import Kernel, Rendered, size_of
from onnxcl.codegen.scalars import Value, c_type, call, literal
from onnxcl.codegen.walk import Walk, scalar_walk, vector_walks
from onnxcl.graph.dims import Shape, ceil_div, hint, index_symbol, multiple_of, product, same, smaller, terms
from onnxcl.graph.primitives import Map, Reduce
from onnxcl.graph.updates import Write
from onnxcl.graph.views import Window
from onnxcl.plan.target import Target

_CPU_CHUNK = 2048  # elements that a CPU takes at a time, to pay for working out where they are
_CPU_TASK = 16384  # elements that are worth waking another core for
_LONG_FOLD = 49  # elements; more than any window that a strip spells out
_LINE = 16  # floats in a cache line
_GROUP, _LARGEST_GROUP = 256, 1024  # work-items
_STRIPS = (4, 7, 5, 3, 2)  # neighbours that are taken together, the best first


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

    def in_sub_group(self, number: int, value: str) -> str:
        function = self._op(number).function
        reduced = f"sub_group_reduce_{function}({value})"
        may_drop_nan = function != "add" and self.type(number, 1) == "float"
        return f"(sub_group_any({value} != {value}) ? NAN : {reduced})" if may_drop_nan else reduced

    def accumulate(self, number: int, variable: str, row: int, column: int) -> str:
        (x,) = self.reductions[number].inputs
        block = self._block(row, column, number)
        return str(block.accumulate(variable, self._op(number).function, x, self._index(row, column)))

    def store_kept(self, row: int) -> str:
        return str(self._block(row, 1, len(self.reductions)).store(self.kept, self.rows.index(row)))

    def store_full(self, row: int, column: int) -> str:
        return str(self._block(row, column, len(self.reductions)).store(self.full, self._index(row, column)))

    def strip(self, row: int) -> str:
        """Whole rows of a strip, with their windows spelled out in one block, so that they share their loads."""
        (reduction,), neighbours = self.reductions, range(self.rows.strip)
        block = Block(self.kernel, row)
        for n in neighbours:
            block.write(f"{self.type(0, row)} total{n} = {self.start(0)};")
        for tap in np.ndindex(tuple(map(int, self.columns.shape))):
            for n in neighbours:
                index = tuple(a + b for a, b in zip(self.rows.index(row, n), tap, strict=True))
                block.accumulate(f"total{n}", self._op(0).function, reduction.inputs[0], index)
        for n in neighbours:
            total = {reduction: Value(f"total{n}", row)}
            block.write(str(Block(self.kernel, row, total).store(self.kept, self.rows.index(row, n))))
        return str(block)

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
    if not rows.is_tiled:
        rows = replace(rows, strip=_strip(Hooks(kernel, rows, columns), target))
    variables = {"hooks": Hooks(kernel, rows, columns), "rows": rows, "columns": columns}
    folded = product(columns.shape)
    if target.backend == "cpu":
        chunk = max(1, _CPU_CHUNK // (hint(folded) * rows.lanes * rows.strip))
        chunks = ceil_div(rows.vectors + len(rows.widths) - 1, chunk)
        tasks = smaller(rows.lines * chunks, ceil_div(product(rows.shape) * folded, _CPU_TASK))
        return kernel.render("cpu/loops", tasks, 1, chunk=chunk, chunks=chunks, **variables)
    chunks = rows.vectors + len(rows.widths) - 1
    # Each work-item of a team has a place in local memory for each reduction.
    shared = sum(size_of(c_type(x.dtype, rows.lanes)) for x in group.anchors)
    most = min(target.group_size, 2 ** (max(target.local_bytes // max(shared, 1), 1).bit_length() - 1))
    items, size = rows.lines * chunks, min(most, _GROUP)
    team = _team(rows, columns, size, target)
    # Where long columns leave cores idle, those that work take more work-items.
    while size < min(most, _LARGEST_GROUP) and hint(items) * team <= size * target.cores:
        larger = _team(rows, columns, 2 * size, target)
        if larger <= team or 2 * larger > hint(columns.lines * columns.vectors):
            break
        size, team = 2 * size, larger
    # Neighbouring work-items must touch neighbouring memory: a team is side by side only if its columns are.
    stride = size // team if _rows_are_innermost(rows, columns) else 1
    return kernel.render(
        "gpu/loops",
        ceil_div(items, size // team),
        size,
        chunks=chunks,
        team=team,
        stride=stride,
        size=size,
        sub_group_size=_sub_group_size(group, rows, team, stride, target),
        **variables,
    )


def _sub_group_size(group: Group, rows: Walk, team: int, stride: int, target: Target) -> int:
    """That of the sub-groups that combine a team's results first, or 0."""
    sub_groups = target.features.sub_groups
    if sub_groups is None or team < sub_groups.size or stride > 1 or rows.lanes > 1:
        return 0
    has_function = all(isinstance(x.op, Reduce) and x.op.function in ("add", "max", "min") for x in group.anchors)
    return sub_groups.size if has_function and all(c_type(x.dtype) in ("float", "int") for x in group.anchors) else 0


def _strip(hooks: Hooks, target: Target) -> int:
    """How many neighbours to take together, where small windows overlap: depthwise convolutions and pooling."""
    rows, taps = hooks.rows, product(hooks.columns.shape)
    overlaps = any(isinstance(x.op, Window) and hint(x.op.size) > x.op.stride for x in hooks.kernel.group.nodes)
    if not (
        overlaps and isinstance(taps, int) and taps <= _LONG_FOLD and len(hooks.reductions) == 1 and not hooks.full
    ):
        return 1
    if rows.lanes == 1 or len(rows.widths) > 1 or not rows.loops:
        return 1
    room = max(_STRIPS) if target.backend == "cpu" else hint(rows.lines * rows.vectors) // _busy_items(target)
    return next((strip for strip in _STRIPS if strip <= room and multiple_of(rows.loops[-1][1], strip)), 1)


def _busy_items(target: Target) -> int:
    return target.cores * target.gpu_costs.busy_items


def _rows_are_innermost(rows: Walk, columns: Walk) -> bool:
    if rows.lanes != columns.lanes:
        return rows.lanes > 1
    return not same(product(rows.shape[columns.lead :]), 1)


def _team(rows: Walk, columns: Walk, size: int, target: Target) -> int:
    """How many work-items share a row. They meet at barriers, so the rows cannot have a tail."""
    steps, items = hint(columns.lines * columns.vectors), hint(rows.lines * rows.vectors)
    if len(rows.widths) > 1 or rows.strip > 1 or steps < 16:
        return 1
    along = not _rows_are_innermost(rows, columns)
    abreast = 8 if items >= 8 * target.cores else 2  # teams in a group: wide reads, unless that leaves cores idle
    abreast = min(abreast, 2 ** (items - 1).bit_length())
    team, most = 1, size if along else max(size // abreast, 1)
    while team < most and 2 * team <= steps:
        reads_better_with_more = along and (team < 32 or 8 * team < steps)
        if items * team >= _busy_items(target) and not reads_better_with_more:
            break
        team *= 2
    return team


def _tiled(rows: Walk, trial: Kernel) -> Walk | None:
    """For a transposition on a CPU: lanes that stride through a tensor then use up each cache line that they touch."""
    if not rows.loops or len(trial.strided_reads) < trial.split_loads:
        return None
    name, size = rows.loops[-1]
    (step,) = terms(index_symbol(name, size))
    if any(terms(offset).get(step) != 1 for offset in trial.strided_reads):
        return None
    strip = next((strip for strip in range(_LINE, 1, -1) if multiple_of(size, strip)), 1)
    return replace(rows, strip=strip, is_tiled=True)


def _choose_walks(group: Group, setting: Setting) -> tuple[Walk, Walk]:
    """The widest vectors, along the longest runs, that the kernel's loads and stores all suit."""
    first = (group.anchors or group.outputs)[0]
    rows = first.inputs[1].shape if isinstance(first.op, Write) else first.shape
    full = group.anchors[0].inputs[0].shape if group.anchors else rows
    columns = tuple(1 if same(kept, size) else size for kept, size in zip(rows, full, strict=True))
    plain_rows, plain_columns = (scalar_walk(prefix, shape) for prefix, shape in (("r", rows), ("c", columns)))
    # A GPU's widest load is 16 bytes, which is 8 halves. A depthwise convolution has no registers for that many.
    is_depthwise = any(isinstance(x.op, Window) for x in group.nodes) and any(x.op == Map("mul") for x in group.nodes)
    halves = all(setting.storage(x).item_bytes <= 2 for x in group.outputs) and not is_depthwise
    widest = 8 if setting.target.backend == "gpu" and halves else setting.target.lanes
    is_long = hint(product(columns)) > _LONG_FOLD
    if setting.target.backend == "cpu" and (is_long or (group.is_heavy and not group.anchors)):
        widest = 16  # a whole cache line, and on narrower vectors several sums that do not wait for each other
    candidates = [
        *((walk, plain_columns) for walk in vector_walks(plain_rows, widest)),
        *((plain_rows, walk) for walk in vector_walks(plain_columns, widest)),
    ]
    is_sparse = hint(product(rows)) < _busy_items(setting.target) and is_long
    if setting.target.backend == "gpu" and is_sparse:  # few long rows need teams, which a tail would rule out
        candidates = [pair for pair in candidates if len(pair[0].widths) == 1]
    second_best = None
    for row_walk, column_walk in candidates:
        trial = Kernel(group, setting, is_trial=True)
        hooks, lanes = Hooks(trial, row_walk, column_walk), (row_walk.lanes, column_walk.lanes)
        for number in range(len(group.anchors)):
            hooks.accumulate(number, "", *lanes)
        hooks.store_kept(lanes[0])
        hooks.store_full(*lanes)
        walk, plain = (row_walk, plain_rows) if row_walk.lanes > 1 else (column_walk, plain_columns)
        if trial.split_stores or (walk.prefix in trial.divided and walk.lead != plain.lead):
            continue
        if not trial.split_loads:
            return row_walk, column_walk
        if setting.target.backend == "gpu" and not group.anchors and len(walk.widths) == 1:
            second_best = second_best or (row_walk, column_walk)  # wide stores still pay there
        elif setting.target.backend == "cpu" and not group.anchors and (tiled := _tiled(row_walk, trial)):
            second_best = second_best or (tiled, column_walk)
    return second_best or (plain_rows, plain_columns)
