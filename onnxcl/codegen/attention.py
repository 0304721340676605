"""Attention as one kernel, which never stores the scores."""

from onnxcl.codegen.block import Block, lane
from onnxcl.codegen.group import Group, Setting
from onnxcl.codegen.kernel import Kernel, Rendered
from onnxcl.codegen.scalars import Value
from onnxcl.graph.contractions import Attend, Scores
from onnxcl.graph.dims import Shape, ceil_div, hint, index_symbol, product
from onnxcl.graph.indexing import unflatten
from onnxcl.graph.tensor import Tensor
from onnxcl.graph.tiles import Precision

BLOCK = 64  # queries of a work-group, and keys of a step
ITEMS = 128
_LANES = 8
_WIDEST_FETCH = 128  # elements of a key and its value


def pitch(width: int, operands: Precision) -> int:
    """The words in a staged row. Four spare ones keep a warp's reads in different banks."""
    return width // (2 if operands == "fp16" else 1) + 4


class Hooks:
    """What the template calls. It declares `g`, the row `m`, the key `j`, and `k` and `n`, which count vectors."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        (self.anchor,) = kernel.group.anchors
        self.logits, self.values = self.anchor.inputs
        (self.scores,) = (x for x in kernel.group.nodes if isinstance(x.op, Scores))
        self.queries, self.keys = self.scores.inputs

    def load(self, variable: str, x: Tensor) -> str:
        """Vector `k` of row `m`."""
        return str(Block(self.kernel, _LANES).assign(variable, x, self._index(x, "k", _LANES)))

    def load_halves(self, variable: str, x: Tensor) -> str:
        """The same as four words. Halves that only have to be moved are not converted, so nothing waits for them."""
        block, index = Block(self.kernel, _LANES), self._index(x, "k", _LANES)
        halves = block.stored_halves(x, index) or f"to_float16_8({block.vector(x, index, _LANES)})"
        block.write(f"{variable} = as_uint4({halves});")
        return str(block)

    def logit(self, variable: str) -> str:
        """Turn the score of row `m` and key `j` into what the softmax takes."""
        block = Block(self.kernel, 1, {self.scores: Value(variable, 1)})
        return str(block.assign(variable, self.logits, self._index(self.logits, "j", 1)))

    def store(self, value: str, lanes: int) -> str:
        block = Block(self.kernel, lanes, {self.anchor: Value(value, lanes)})
        return str(block.store(self.kernel.group.outputs, self._index(self.anchor, "n", lanes)))

    def _index(self, x: Tensor, name: str, lanes: int) -> Shape:
        *batch, rows, width = x.shape
        column = index_symbol(name, width // lanes) * lanes + lane(lanes)
        return (*unflatten(index_symbol("g", product(batch)), tuple(batch)), index_symbol("m", rows), column)


def render_attention(group: Group, setting: Setting) -> Rendered:
    kernel = Kernel(group, setting)
    hooks = Hooks(kernel)
    assert isinstance(hooks.anchor.op, Attend)
    operands = hooks.anchor.op.operands
    (*batch, rows, columns), (length, depth) = hooks.anchor.shape, hooks.keys.shape[-2:]
    groups, unit = product(batch) * ceil_div(rows, BLOCK), setting.target.units[-1]
    return kernel.render(
        f"{unit.folder}/attention",
        groups,
        ITEMS,
        hooks=hooks,
        operands=operands,
        emulated=unit.is_emulated,
        # Fetching ahead takes registers. That pays where a core has no other groups to run while one waits.
        fetches_ahead=hint(groups) <= 2 * setting.target.cores and depth + columns <= _WIDEST_FETCH,
        rows=rows,
        bands=ceil_div(rows, BLOCK),
        length=length,
        depth=depth,
        columns=columns,
        key_pitch=pitch(int(depth), operands),
        value_pitch=pitch(int(columns), operands),
        lanes=_LANES,
        overhangs=False,
        ragged=False,
    )
