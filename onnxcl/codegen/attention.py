"""Attention as one kernel, which never stores the scores."""

import math
from typing import Any, NamedTuple

from onnxcl.codegen.block import Block, lane
from onnxcl.codegen.group import Group, Setting
from onnxcl.codegen.kernel import Kernel, Rendered
from onnxcl.codegen.scalars import Value, weighted_mean
from onnxcl.graph.contractions import Attend, Scores
from onnxcl.graph.dims import Dim, Shape, ceil_div, hint, index_symbol, product
from onnxcl.graph.indexing import unflatten
from onnxcl.graph.tensor import Tensor
from onnxcl.graph.tiles import Precision
from onnxcl.plan.target import Target

WIDEST_PANEL = 128  # columns of the values. A wider head has its scores computed again for each panel
_BLOCK = 64  # keys of a step; and on a matrix unit, queries of a work-group
_UNIT_ITEMS, _UNIT_LANES = 128, 8
_WIDEST_FETCH = 128  # elements of a key and its value
_GPU_BYTES = {128: 25_000, 64: 18_000}  # of local memory, at most, for each size of work-group
_CPU_ROWS = 6  # of the sums in registers
_CPU_SUMS = 6144  # of a band: with its scores, keys and values, that takes about 100 kB of a work-item's stack


class Padding(NamedTuple):
    """What a template wants a head's sizes to be multiples of."""

    depth: int
    width: int


def padding(operands: Precision, target: Target) -> Padding:
    if target.backend == "cpu":
        return Padding(target.lanes, target.lanes)
    return Padding(16, 4) if operands == "fp32" else Padding(16, 32)


def fits(operands: Precision, depth: int, width: int, target: Target) -> bool:
    """Whether the device has room for the template, given a head's padded sizes."""
    if operands == "fp32":
        return target.backend == "cpu" or bool(_gpu_sizes(target))
    local_bytes = 4 * _BLOCK * (_pitch(depth, operands) + _pitch(width, operands))
    return max(depth, width) <= WIDEST_PANEL and local_bytes <= target.local_bytes and target.group_size >= _UNIT_ITEMS


class Hooks:
    """What the templates call. They declare `g`, the row `m`, the key `j`, and `k` and `n`, which count vectors."""

    def __init__(self, kernel: Kernel, lanes: int) -> None:
        self.kernel, self.lanes = kernel, lanes
        (self.anchor,) = kernel.group.anchors
        assert isinstance(self.anchor.op, Attend)
        self.op = self.anchor.op
        self.logits, self.values, *factors = self.anchor.inputs
        self.factor = factors[0] if factors else None
        (self.scores,) = (x for x in kernel.group.nodes if isinstance(x.op, Scores))
        self.queries, self.keys = self.scores.inputs

    def load(self, variable: str, x: Tensor) -> str:
        """Vector `k` of row `m`."""
        return str(Block(self.kernel, self.lanes).assign(variable, x, self._index(x, "k", self.lanes)))

    def load_halves(self, variable: str, x: Tensor) -> str:
        """The same as four words. Halves that only have to be moved are not converted, so nothing waits for them."""
        block, index = Block(self.kernel, self.lanes), self._index(x, "k", self.lanes)
        halves = block.stored_halves(x, index) or f"to_float16_8({block.vector(x, index, self.lanes)})"
        block.write(f"{variable} = as_uint4({halves});")
        return str(block)

    def logit(self, variable: str, lanes: int = 1) -> str:
        """Turn the score of row `m` and key `j` into what the softmax takes. `j` counts vectors of `lanes`."""
        block = Block(self.kernel, lanes, {self.scores: Value(variable, lanes)})
        return str(block.assign(variable, self.logits, self._index(self.logits, "j", lanes)))

    def weigh(self, variable: str, lanes: int = 1) -> str:
        """Likewise, apply the factor that follows the softmax."""
        assert self.factor is not None
        block = Block(self.kernel, lanes)
        block.write(f"{variable} *= {block.vector(self.factor, self._index(self.factor, 'j', lanes), lanes)};")
        return str(block)

    def mean(self, sums: str, total: str, lanes: int) -> str:
        return weighted_mean(sums, total, self.op.zeros, lanes)

    def store(self, value: str, lanes: int) -> str:
        block = Block(self.kernel, lanes, {self.anchor: Value(value, lanes)})
        return str(block.store(self.kernel.group.outputs, self._index(self.anchor, "n", lanes)))

    def _index(self, x: Tensor, name: str, lanes: int) -> Shape:
        *batch, rows, width = x.shape
        column = index_symbol(name, width // lanes) * lanes + lane(lanes)
        return (*unflatten(index_symbol("g", product(batch)), tuple(batch)), index_symbol("m", rows), column)


def render_attention(group: Group, setting: Setting) -> Rendered:
    kernel, target, (anchor,) = Kernel(group, setting), setting.target, group.anchors
    assert isinstance(anchor.op, Attend)
    if target.backend == "cpu":
        template, lanes, variables_of = "cpu/attention", target.lanes, _cpu_variables
    elif anchor.op.operands == "fp32":
        template, lanes, variables_of = "gpu/attention", 4, _gpu_variables
    else:
        template, lanes, variables_of = f"{target.units[-1].folder}/attention", _UNIT_LANES, _unit_variables
    hooks = Hooks(kernel, lanes)
    (*batch, rows, columns), (length, depth), width = anchor.shape, hooks.keys.shape[-2:], hooks.values.shape[-1]
    own = variables_of(hooks, target)
    bands, panels = ceil_div(rows, own["band"]), ceil_div(width, own["panel"])
    return kernel.render(
        template,
        product(batch) * bands * panels,
        own["items"],
        hooks=hooks,
        batch=product(batch),
        rows=rows,
        bands=bands,
        panels=panels,
        length=length,
        depth=depth,
        width=width,
        columns=columns,
        lanes=lanes,
        overhangs=columns % own["panel"] != 0,
        ragged=columns % lanes != 0,
        **own,
    )


def _tasks(hooks: Hooks, band: int) -> int:
    *batch, rows, _ = hooks.anchor.shape
    return hint(product(batch)) * math.ceil(hint(rows) / band)


def _largest_part(size: Dim, step: int, most: int) -> int:
    """The largest multiple of `step` that divides `size`."""
    return next(part for part in range(most, 0, -step) if size % part == 0)


def _cpu_variables(hooks: Hooks, target: Target) -> dict[str, Any]:
    (length, depth), lanes = hooks.keys.shape[-2:], target.lanes
    panel = min(int(hooks.values.shape[-1]), WIDEST_PANEL)
    band = _CPU_SUMS // max(panel, _BLOCK) // _CPU_ROWS * _CPU_ROWS
    if isinstance(rows := hooks.anchor.shape[-2], int):
        bands = math.ceil(rows / band)
        while _tasks(hooks, math.ceil(rows / bands)) < 2 * target.cores and rows > 4 * _CPU_ROWS * bands:
            bands += 1
        band = math.ceil(rows / (bands * _CPU_ROWS)) * _CPU_ROWS
    return {
        "items": 1,
        "band": band,
        "panel": panel,
        "block": min(_BLOCK, math.ceil(length / lanes) * lanes) if isinstance(length, int) else _BLOCK,
        "slab": _largest_part(depth, lanes, WIDEST_PANEL),
        "down": _CPU_ROWS,
        "across": (target.registers - 2) // (_CPU_ROWS + 1),
    }


def _gpu_sizes(target: Target) -> list[int]:
    return [items for items, size in _GPU_BYTES.items() if items <= target.group_size and size <= target.local_bytes]


def _gpu_variables(hooks: Hooks, target: Target) -> dict[str, Any]:
    sizes = _gpu_sizes(target)
    items = next((items for items in sizes if _tasks(hooks, items // 4) >= target.cores), sizes[-1])
    is_wide = hooks.values.shape[-1] > 64 and target.gpu_costs.most_sums > 32
    slab = _largest_part(hooks.keys.shape[-1], 16, 32 if target.gpu_costs.most_sums > 32 else 16)
    return {"items": items, "band": items // 4, "panel": WIDEST_PANEL if is_wide else 64, "slab": slab}


def _unit_variables(hooks: Hooks, target: Target) -> dict[str, Any]:
    operands, depth, width = hooks.op.operands, int(hooks.keys.shape[-1]), int(hooks.values.shape[-1])
    return {
        "items": _UNIT_ITEMS,
        "band": _BLOCK,
        "panel": width,
        "operands": operands,
        "emulated": target.units[-1].is_emulated,
        # Fetching ahead takes registers. That pays where a core has no other groups to run while one waits.
        "fetches_ahead": _tasks(hooks, _BLOCK) <= 2 * target.cores and depth + width <= _WIDEST_FETCH,
        "key_pitch": _pitch(depth, operands),
        "value_pitch": _pitch(width, operands),
    }


def _pitch(width: int, operands: Precision) -> int:
    """The words in a staged row. Four spare ones keep a warp's reads in different banks."""
    return width // (2 if operands == "fp16" else 1) + 4
