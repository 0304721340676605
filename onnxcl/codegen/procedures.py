"""The kernels that sort, scatter, suppress and keep running sums. Only their loads are hooks."""

from functools import partial
from typing import Any

from onnxcl.codegen.block import Block
from onnxcl.codegen.group import Group, Setting
from onnxcl.codegen.kernel import Kernel, Rendered, Workspace
from onnxcl.codegen.scalars import c_type, call, suffix
from onnxcl.codegen.walk import Walk
from onnxcl.graph.dims import Dim, Shape, bounds, ceil_div, hint, index_symbol, larger, multiple_of, product, smaller
from onnxcl.graph.searches import Merge, RunningSum, Scatter, Sort, Suppress
from onnxcl.graph.tensor import Tensor

_GROUP = 256  # work-items
_CPU_TASK = 16384  # elements that are worth waking another core for
_WIDEST = 16  # lanes
_BLOCK = 256  # terms of a running sum that are added up apart from the earlier ones
_SCAN = 8  # elements that a core copies in the time that it takes to look at a scatter's index


class Line:
    """A tensor's elements after the `leading` indices: the vector numbered `v`, or the one element at `at`."""

    def __init__(self, kernel: Kernel, setting: Setting, x: Tensor, leading: Shape) -> None:
        self._kernel, self._x, self._leading = kernel, x, leading
        self.length = product(x.shape[len(leading) :])

        def suits(lanes: int) -> bool:
            trial = Kernel(kernel.group, setting, is_trial=True)
            Block(trial, lanes).value(x, self._index(lanes))
            return not trial.split_loads

        self.lanes = next((lanes for lanes in (_WIDEST, 8, 4) if lanes <= hint(self.length) and suits(lanes)), 1)
        self.vectors = self.length // self.lanes if self.lanes > 1 else 0
        self.has_tail = not multiple_of(self.length, self.lanes)

    def load(self, variable: str, lanes: int) -> str:
        declaration = f"{c_type(self._x.dtype, lanes)} {variable};\n"
        return declaration + str(Block(self._kernel, lanes).assign(variable, self._x, self._index(lanes)))

    def _index(self, lanes: int) -> Shape:
        walk = Walk("v" if lanes > 1 else "at", self._x.shape[len(self._leading) :], 0, lanes)
        return *self._leading, *walk.index(lanes)


def _load(kernel: Kernel, variable: str, x: Tensor, *names: str) -> str:
    """Declare a variable with the element of `x` whose indices are in the variables `names`."""
    index = tuple(map(index_symbol, names, x.shape))
    return f"{c_type(x.dtype)} {variable};\n{Block(kernel, 1).assign(variable, x, index)}"


def _store(kernel: Kernel, y: Tensor, value: str, offset: str, lanes: int, function: str | None = None) -> str:
    """Put `value` into `y`, or fold it in with `function`."""
    n, pointer, stored = suffix(lanes), kernel.pointer(y), kernel.storage(y)
    old, read = f"vload{n}(0, {pointer} + {offset})" if n else f"{pointer}[{offset}]", ""
    if function:
        read = f"const {c_type(y.dtype, lanes)} old = {stored.decode.format(old, n=n)};\n"
        value = call(function, ["old", value], y.dtype, lanes)
    new = stored.encode.format(f"({value})", n=n)
    return read + (f"vstore{n}({new}, 0, {pointer} + {offset});" if n else f"{old} = {new};")


def _tasks(rows: Dim, length: Dim, setting: Setting) -> Dim:
    """Of a CPU, each with a workspace of its own."""
    return smaller(smaller(rows, setting.target.cores), ceil_div(rows * length, _CPU_TASK))


def render_sort(group: Group, setting: Setting) -> Rendered:
    kernel, (anchor,) = Kernel(group, setting), group.anchors
    (keys,), op = anchor.inputs, anchor.op
    assert isinstance(op, Sort)
    rows, length = keys.shape
    room = op.count + larger(op.count, _WIDEST)
    capacity = ceil_div(smaller(length, room + _WIDEST) + 1, _WIDEST) * _WIDEST
    words = 2 * capacity * (keys.dtype.itemsize // 4 + 1)
    most = smaller(rows, setting.target.cores)
    return kernel.render(
        "cpu/sort",
        _tasks(rows, length, setting),
        1,
        op=op,
        rows=rows,
        room=room,
        capacity=capacity,
        words=words,
        key=c_type(keys.dtype),
        line=Line(kernel, setting, keys, (index_symbol("row", rows),)),
        memory=kernel.pointer(Workspace(most * words)),
        result=kernel.pointer(anchor),
    )


def render_merge(group: Group, setting: Setting) -> Rendered:
    kernel, (anchor,) = Kernel(group, setting), group.anchors
    (keys, positions), op, size = anchor.inputs, anchor.op, min(setting.target.group_size, _GROUP)
    assert isinstance(op, Merge)
    return kernel.render(
        "gpu/merge",
        ceil_div(keys.size, size),
        size,
        op=op,
        size=size,
        rows=keys.shape[0],
        length=keys.shape[1],
        first_step=1 << (bounds(op.run)[1].bit_length() - 1),
        load_key=_load(kernel, "key", keys, "row", "at"),
        load_other=_load(kernel, "other", keys, "row", "probe"),
        load_position=_load(kernel, "position", positions, "row", "at"),
        result=kernel.pointer(anchor),
    )


def render_latest(group: Group, setting: Setting) -> Rendered:
    kernel, (anchor,) = Kernel(group, setting), group.anchors
    (rows,), size = anchor.inputs, min(setting.target.group_size, _GROUP)
    variables = {"places": anchor.size, "positions": rows.size, "load": _load(kernel, "place", rows, "position")}
    return kernel.render("gpu/latest", 1, size, size=size, result=kernel.pointer(anchor), **variables)


def render_scatter(group: Group, setting: Setting) -> Rendered:
    kernel, (anchor,) = Kernel(group, setting), group.anchors
    (x, rows, updates), op = anchor.inputs, anchor.op
    assert isinstance(op, Scatter)
    # Every task looks at every index.
    work = x.size + updates.size
    most = max(1, min(setting.target.cores, hint(work) // (_SCAN * max(hint(rows.size), 1))))
    return kernel.render(
        "cpu/scatter",
        smaller(most, ceil_div(work, _CPU_TASK)),
        1,
        function=op.function,
        block=_WIDEST,
        rows=x.shape[0],
        count=rows.size,
        start=Line(kernel, setting, x, ()),
        update=Line(kernel, setting, updates, (index_symbol("position", rows.size),)),
        load_row=_load(kernel, "row", rows, "position"),
        store=partial(_store, kernel, anchor),
    )


def render_running_sum(group: Group, setting: Setting) -> Rendered:
    kernel, (anchor,) = Kernel(group, setting), group.anchors
    (x,), (outers, length, _) = anchor.inputs, anchor.shape
    assert isinstance(anchor.op, RunningSum)
    line = Line(kernel, setting, x, (index_symbol("outer", outers), index_symbol("row", length)))
    steps = line.length // line.lanes
    chunks = larger(ceil_div(steps, _WIDEST), 1)
    return kernel.render(
        "cpu/running_sum",
        smaller(outers * chunks, ceil_div(x.size, _CPU_TASK)),
        1,
        is_exclusive=anchor.op.is_exclusive,
        outers=outers,
        length=length,
        line=line,
        steps=steps,
        chunks=chunks,
        chunk=_WIDEST,
        block=_BLOCK,
        type=partial(c_type, x.dtype),
        add=lambda a, b, lanes: call("add", [a, b], x.dtype, lanes),
        store=partial(_store, kernel, anchor),
    )


def render_suppress(group: Group, setting: Setting) -> Rendered:
    kernel, (anchor,) = Kernel(group, setting), group.anchors
    lists, threshold, *sides = anchor.inputs
    assert isinstance(anchor.op, Suppress)
    (batch, each, length), count = lists.shape, anchor.op.count
    variables: dict[str, Any] = {
        "rows": batch * each,
        "each": each,
        "length": length,
        "count": count,
        "load_threshold": _load(kernel, "threshold", threshold),
        "load_number": _load(kernel, "number", lists, "image", "list", "at"),
        "load_sides": [_load(kernel, f"side{n}", x, "image", "number") for n, x in enumerate(sides)],
        "result": kernel.pointer(anchor),
    }
    if setting.target.backend == "gpu":
        size, memory = min(setting.target.group_size, _GROUP), kernel.pointer(Workspace(4 * anchor.size))
        return kernel.render("gpu/suppress", batch * each, size, size=size, memory=memory, **variables)
    capacity = ceil_div(count, _WIDEST) * _WIDEST
    memory = kernel.pointer(Workspace(4 * capacity * smaller(batch * each, setting.target.cores)))
    tasks = _tasks(batch * each, length, setting)
    return kernel.render("cpu/suppress", tasks, 1, capacity=capacity, memory=memory, **variables)
