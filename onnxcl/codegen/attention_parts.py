"""Attention for a decoder's step, with the keys split among the cores. It does little but read the KV cache."""

import math

from onnxcl.codegen.attention import Hooks, padding
from onnxcl.codegen.block import Block, lane
from onnxcl.codegen.group import Group, Setting
from onnxcl.codegen.kernel import Kernel, Rendered
from onnxcl.codegen.scalars import Value
from onnxcl.graph.contractions import AttendInParts
from onnxcl.graph.dims import Dim, Shape, ceil_div, hint, index_symbol, product, smaller
from onnxcl.graph.indexing import unflatten
from onnxcl.plan.target import Target

_WIDEST = 256  # elements of a head
_CPU_BLOCK, _GPU_BLOCK = 64, 32  # keys of a step
_CPU_BAND, _GPU_BAND = 4, 8  # queries of a task
_MOST_PARTS = 32  # since they are joined one after another
_ITEMS, _LEAST_ITEMS = 256, 64


def parts_fit(depth: int, width: int, target: Target) -> bool:
    if max(depth, width) > _WIDEST:
        return False
    padded = math.ceil(max(depth, width) / padding("fp32", target).depth) * padding("fp32", target).depth
    return target.backend == "cpu" or (target.group_size >= _LEAST_ITEMS and _gpu_block(padded, target) > 0)


def split_keys(scores: Shape, target: Target) -> tuple[Dim, Dim]:
    """The number of parts, and the keys in each."""
    *batch, _, length = scores
    heads = hint(product(batch))
    if target.backend == "cpu":
        step, most = _CPU_BLOCK, target.cores // math.gcd(heads, target.cores)  # so that the cores get equal shares
    else:
        step, most = _GPU_BLOCK, max(2 * target.cores // heads, 1)
    parts = smaller(ceil_div(length, step), min(most, _MOST_PARTS))
    return parts, ceil_div(length, parts * target.lanes) * target.lanes


class PartHooks(Hooks):
    """The templates also declare `part`."""

    def store_sums(self, value: str) -> str:
        """Vector `n` of row `m`."""
        column = index_symbol("n", self.values.shape[-1] // self.lanes) * self.lanes + lane(self.lanes)
        return self._store(Value(value, self.lanes), column)

    def store_statistic(self, number: int, value: str) -> str:
        return self._store(Value(value, 1), self.values.shape[-1] + number)

    def _store(self, value: Value, column: Dim) -> str:
        *batch, parts, rows, _ = self.anchor.shape
        head = unflatten(index_symbol("g", product(batch)), tuple(batch))
        index = (*head, index_symbol("part", parts), index_symbol("m", rows), column)
        return str(Block(self.kernel, value.lanes, {self.anchor: value}).store([self.anchor], index))


def render_attention_parts(group: Group, setting: Setting) -> Rendered:
    kernel, target = Kernel(group, setting), setting.target
    hooks = PartHooks(kernel, target.lanes)
    assert isinstance(hooks.op, AttendInParts)
    (*batch, parts, rows, _), depth, width = hooks.anchor.shape, int(hooks.keys.shape[-1]), int(hooks.values.shape[-1])
    bands = math.ceil(int(rows) / (_CPU_BAND if target.backend == "cpu" else _GPU_BAND))
    band, items = math.ceil(int(rows) / bands), 1 if target.backend == "cpu" else min(_ITEMS, target.group_size)
    if target.backend == "cpu":
        most = (target.registers - band - 1) // band
        own = {"block": _CPU_BLOCK, "across": next(n for n in range(most, 0, -1) if width // target.lanes % n == 0)}
    else:
        own = {"block": _gpu_block(max(depth, width), target), "items": items}
    return kernel.render(
        f"{target.backend}/attention_parts",
        product(batch) * parts * bands,
        items,
        hooks=hooks,
        batch=product(batch),
        rows=rows,
        band=band,
        bands=bands,
        parts=parts,
        keys=hooks.op.keys,
        length=hooks.keys.shape[-2],
        depth=depth,
        panel=width,
        lanes=target.lanes,
        **own,
    )


def _gpu_block(width: int, target: Target) -> int:
    """As many keys as local memory and the registers have room for, or 0."""

    def fits(keys: int) -> bool:
        floats = _GPU_BAND * (width + 2 * keys + 8) + keys * (width + 4)
        fetched = 2 * keys * width // min(_ITEMS, target.group_size)
        return 4 * floats <= target.local_bytes and fetched <= target.gpu_costs.most_sums // 2

    return next(filter(fits, (_GPU_BLOCK, _GPU_BLOCK // 2, _GPU_BLOCK // 4)), 0)
