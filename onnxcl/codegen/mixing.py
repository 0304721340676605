"""The kernel that takes small squares of vectors into and out of Winograd's form."""

from onnxcl.codegen.block import Block, lane
from onnxcl.codegen.group import Group, Setting
from onnxcl.codegen.kernel import Kernel, Rendered
from onnxcl.codegen.scalars import Value, literal, suffix
from onnxcl.graph.contractions import Mix
from onnxcl.graph.dims import Shape, ceil_div, divide, index_symbol, multiple_of, product, smaller
from onnxcl.graph.dtypes import FLOAT32
from onnxcl.graph.indexing import unflatten

_CPU_TASK = 64  # squares of vectors that are worth waking another core for
# A result is in doubt if all of its vector is below this fraction of the square's mean magnitude, less what is
# negligible. The others are within about 1e-4 of their vector's largest value, or within 1e-7.
_FRACTION, _NEGLIGIBLE = 2**-4, 2**-12
_MOST = 1e36  # a square of a larger magnitude may overflow while it is mixed


class Hooks:
    """What the template calls. It declares `square`, `c`, which counts vectors, and the counters of its loops."""

    def __init__(self, kernel: Kernel, op: Mix, lanes: int) -> None:
        self.kernel, self.op, self.lanes = kernel, op, lanes
        (self.anchor,) = kernel.group.anchors
        self.source, *self._factors = self.anchor.inputs
        *lead, self.size, _, channels = self.source.shape
        self.squares, self.vectors = product(lead), divide(channels, lanes)[0]
        self._lead = tuple(index_symbol(f"at{axis}", size) for axis, size in enumerate(lead))
        self._channel = index_symbol("c", self.vectors) * lanes + lane(lanes)
        self.suffix = suffix(lanes)
        self.terms = self._factors[1].shape[:-1] if self._factors else ()
        self.runs, self.run_length = product(self.terms[:-1]), product(self.terms[-1:])
        self.fraction = literal(_FRACTION / (int(self.size) ** 2 * lanes), FLOAT32)
        self.negligible, self.most = literal(_NEGLIGIBLE, FLOAT32), literal(_MOST, FLOAT32)

    def places(self) -> list[str]:
        return [*map(self.kernel.text, unflatten(index_symbol("square", self.squares), self.source.shape[:-3]))]

    def load(self, variable: str, row: int) -> str:
        index = (*self._lead, row, index_symbol("j", self.size), self._channel)
        return str(Block(self.kernel, self.lanes).assign(variable, self.source, index))

    def mixed(self, row: int, element: str) -> str:
        """A row of the matrix by the values that `element` names, given their number."""
        text = ""
        for number in range(len(self.op.matrix[row])):
            text = self._added(row, number, element % number, text)
        return text

    def factor(self, row: int, column: str) -> str:
        """An element of the matrix, without a table in memory."""
        *first, last = (literal(factor, FLOAT32) for factor in self.op.matrix[row])
        return "".join(f"{column} == {number} ? {factor} : " for number, factor in enumerate(first)) + last

    def _added(self, row: int, column: int, value: str, total: str) -> str:
        """`total`, which may be empty, and `value` times an element of the matrix."""
        factor = self.op.matrix[row][column]
        scale = f"(float{self.suffix}){literal(factor, FLOAT32)}"
        if factor in (1, -1):
            return f"({total} {'+' if factor > 0 else '-'} {value})"
        if not factor:
            return total
        return f"multiply_add{self.suffix}({scale}, {value}, {total})" if total else f"({scale} * {value})"

    def store(self, value: str) -> str:
        block = Block(self.kernel, self.lanes, {self.anchor: Value(value, self.lanes)})
        return str(block.store(self.kernel.group.outputs, (*self._place(), self._channel)))

    def load_factors(self, left: str, right: str) -> str:
        """Those of term `k` of a `run`."""
        term = (*unflatten(index_symbol("run", self.runs), self.terms[:-1]), index_symbol("k", self.run_length))
        block = Block(self.kernel, self.lanes).assign(left, self._factors[0], (*self._place(), *term))
        return str(block.assign(right, self._factors[1], (*term, self._channel)))

    def sum_of_lanes(self, vector: str) -> str:
        return " + ".join(f"{vector}.s{number:x}" for number in range(self.lanes)) if self.lanes > 1 else vector

    def in_any_lane(self, condition: str) -> str:
        return f"any({condition})" if self.lanes > 1 else f"({condition})"

    def _place(self) -> Shape:
        """Of the result at row `y` and column `x`, of the image if there is one, else of the square."""
        lead, sizes = (self._lead[:1], self.op.image) if self.op.image else (self._lead, self.anchor.shape[-3:-1])
        return (*lead, index_symbol("y", sizes[0]), index_symbol("x", sizes[1]))


def render_mixing(group: Group, setting: Setting) -> Rendered:
    kernel, target, (anchor,) = Kernel(group, setting), setting.target, group.anchors
    op, is_cpu = anchor.op, target.backend == "cpu"
    assert isinstance(op, Mix)
    if is_cpu:
        lanes, size = 16, 1  # whole cache lines, since a square's places lie far apart
    elif len(anchor.inputs) > 1:
        lanes, size = 4, 128  # one number alone is often far smaller than its square by chance
    else:
        lanes, size = 1, 256
    hooks = Hooks(kernel, op, lanes if multiple_of(anchor.shape[-1], lanes) else 1)
    items, size = hooks.squares * hooks.vectors, min(size, target.group_size)
    groups = smaller(items, ceil_div(items, _CPU_TASK)) if is_cpu else ceil_div(items, size)
    return kernel.render(
        f"{target.backend}/mixing", groups, size, hooks=hooks, size=size, items=items, image=op.image, m=len(op.matrix)
    )
