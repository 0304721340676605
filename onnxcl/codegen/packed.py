"""Products that unpack their weights in registers: any on a CPU, and a matrix by a few vectors on a GPU."""

import math

from onnxcl.codegen.block import Block, lane
from onnxcl.codegen.contraction import find_run
from onnxcl.codegen.group import Group, Setting, is_literal
from onnxcl.codegen.kernel import Kernel, Rendered
from onnxcl.codegen.scalars import Value, literal, suffix
from onnxcl.graph.contractions import MatrixVector, PanelProduct
from onnxcl.graph.dims import Dim, Shape, ceil_div, divide, index_symbol, smaller, substitute
from onnxcl.graph.dtypes import AS_FLOAT16, FLOAT32, is_integer
from onnxcl.graph.indexing import flatten
from onnxcl.graph.quantized import WORD, Dequantize
from onnxcl.graph.tensor import Tensor
from onnxcl.graph.views import broadcast_index
from onnxcl.plan.target import Target

FEW_ROWS = 4  # for which weights are unpacked anew each time that they are used
STEP_BYTES = 16  # of weights, that a GPU's work-item loads at once
_PIECE = 32  # terms, at most, that a CPU adds up before it scales them
_SLAB_BYTES = 16384  # of unpacked weights, which must stay in a core's first-level cache
_CHUNK_BANDS = 22  # that share one unpacking
_CPU_TASK = 2**17  # weights, counted for each row, that are worth handing a core as one more task
_ITEMS, _TEAMS = 256, 2  # neighbours in different teams load the same terms, which halves the cache's work
_ACROSS, _FEW = 16, 4  # sums of a work-item, and those of them that it fetches weights for at once
_BUSY_ITEMS = 384  # for each core
_LINE_BYTES = 8  # of local memory, at most, for each sum of each work-item


def piece_of(weights: Dequantize) -> int:
    """On a CPU, rows of weights are a whole number of pieces long."""
    return min(weights.block, _PIECE) if weights.block < weights.length else _PIECE


def _load_parameters(kernel: Kernel, lanes: int, names: tuple[str, str], product: Tensor, index: Shape) -> str:
    """A product's scales and zero points, as floats."""
    block = Block(kernel, lanes)
    for name, x in zip(names, product.inputs[2:4], strict=True):
        block.write(
            f"{name} = convert_float{suffix(lanes)}({block.vector(x, broadcast_index(index, x.shape), lanes)});"
        )
    return str(block)


class PanelHooks:
    """What `cpu/panel_product.cl` calls. It declares `panel`, `piece`, `m`, and `n`, which counts vectors."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel, (self.anchor,) = kernel, kernel.group.anchors
        assert isinstance(self.anchor.op, PanelProduct)
        self.op, self.lanes = self.anchor.op, kernel.target.lanes

    def words(self) -> str:
        return self.kernel.pointer(self.anchor.inputs[1])

    def row(self, m: str, number: int = 0) -> str:
        """A pointer to a row of an input."""
        x = self.anchor.inputs[number]
        run = find_run(x.reshape((1, x.shape[0], 1, x.shape[1])))
        assert run is not None
        offset = substitute(run.offset, lambda atom: index_symbol(m, x.shape[0]) if atom.key == "m" else None)
        return f"{self.kernel.pointer(run.memory)} + ({self.kernel.text(offset)})"

    def of_piece(self, number: int, m: str) -> str:
        return f"({self.row(m, 4 + number)})[piece]"

    def parameters(self, scale: str, zero: str, vector: int) -> str:
        weights, length = self.op.weights, piece_of(self.op.weights)
        block = divide(index_symbol("piece", weights.length // length) * length, weights.block)[0]
        index = index_symbol("panel", self.anchor.inputs[1].shape[0]), block, vector * self.lanes + lane(self.lanes)
        return _load_parameters(self.kernel, self.lanes, (scale, zero), self.anchor, index)

    def store(self, value: str, lanes: int) -> str:
        index = (
            index_symbol("m", self.anchor.shape[0]),
            index_symbol("n", self.op.columns // lanes) * lanes + lane(lanes),
        )
        return str(
            Block(self.kernel, lanes, {self.anchor: Value(value, lanes)}).store(self.kernel.group.outputs, index)
        )


def render_panel_product(group: Group, setting: Setting) -> Rendered:
    kernel, target = Kernel(group, setting), setting.target
    hooks, lanes = PanelHooks(kernel), target.lanes
    (left, words, _, zeros, *_), weights, (rows, columns) = hooks.anchor.inputs, hooks.op.weights, hooks.anchor.shape
    piece, per_word = piece_of(weights), weights.per_word(WORD)
    if is_integer(left.dtype):
        form, band = "bytes", _even_band(rows, target.registers // 4)
    elif isinstance(rows, int) and rows <= FEW_ROWS:
        form, band = "few", rows
    else:
        form, band = "many", _even_band(rows, 6 * target.registers // 16)
    chunk = (
        band * min(_CHUNK_BANDS, math.ceil(rows / band) if isinstance(rows, int) else _CHUNK_BANDS)
        if form == "many"
        else band
    )
    tasks = words.shape[0] * ceil_div(rows, chunk)
    has_small_codes = form == "bytes" and weights.bits <= 4 and target.dot is not None and target.dot.for_codes
    return kernel.render(
        "cpu/panel_product",
        smaller(tasks, ceil_div(rows * columns * weights.length, _CPU_TASK)),
        1,
        hooks=hooks,
        form=form,
        weights=weights,
        bits=weights.bits,
        has_whole_zeros=is_integer(zeros.dtype),
        per_word=per_word,
        piece_words=piece // per_word,
        pieces=weights.length // piece,
        slab=_SLAB_BYTES // (8 * lanes * piece),
        add_codes="add_codes" if has_small_codes else f"dot_add{lanes}",
        finish_codes="finish_codes" if has_small_codes else "",
        lanes=lanes,
        rows=rows,
        band=band,
        chunk=chunk,
        chunks=ceil_div(rows, chunk),
        panels=words.shape[0],
        columns=columns,
        overhangs=columns % (2 * lanes) != 0,
        ragged=columns % lanes != 0,
    )


def _even_band(rows: Dim, most: int) -> int:
    return math.ceil(rows / math.ceil(rows / most)) if isinstance(rows, int) else most


class VectorHooks:
    """What `gpu/matrix_vector.cl` calls. It declares the row `m`, `step`, the step that is `fetched`, and `n`."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.products = kernel, kernel.group.anchors
        assert isinstance(self.products[0].op, MatrixVector)
        self.op, words = self.products[0].op, self.products[0].inputs[1]
        per_step = STEP_BYTES // kernel.storage(words).item_bytes
        self.terms = per_step * self.op.weights.per_word(words.dtype)
        self.steps = self.op.weights.length // self.terms
        self.pieces = max(self.terms // self.op.weights.block, 1)  # of a step, each with its own scale

    def words(self, product: int, column: str) -> str:
        pointer = self.kernel.pointer(self.products[product].inputs[1])
        return f"((global const uint4 *){pointer})[{column} * {self.steps} + fetched]"

    def floats(self, product: int, words: str, quad: int) -> str:
        if self.kernel.storage(self.products[product].inputs[1]) is AS_FLOAT16:
            return f"from_float16_4(as_ushort4({words}.{('lo', 'hi')[quad]}))"
        return f"as_float4({words})"

    def declare_parameters(self, name: str, product: int) -> str:
        """A scale and a zero point are fetched as they are stored, so that nothing waits to convert them."""
        return " ".join(f"{self.kernel.storage(x).storage} next_{kind}{name};" for kind, x in self._stored(product))

    def fetch_parameters(self, name: str, product: int, column: str, piece: int) -> str:
        term = index_symbol("fetched", self.steps) * self.terms + piece * self.terms // self.pieces
        index = index_symbol(column, self.products[0].shape[1]), divide(term, self.op.weights.block)[0]
        return " ".join(
            f"next_{kind}{name} = {self.kernel.pointer(x)}[{self.kernel.text(flatten(index, x.shape))}];"
            for kind, x in self._stored(product)
        )

    def take_parameters(self, name: str, product: int) -> str:
        texts = {kind: literal(x.numpy().flat[0], x.dtype) for kind, x in self._parameters(product) if is_literal(x)}
        for kind, x in self._stored(product):
            texts[kind] = self.kernel.storage(x).decode.format(f"next_{kind}{name}", n="")
        return " ".join(f"const float {kind}{name} = {text};" for kind, text in texts.items())

    def load(self, variable: str, number: int, quad: int) -> str:
        """Four terms of an input."""
        x = self.products[0].inputs[number]
        index = index_symbol("m", x.shape[0]), quad, index_symbol("step", self.steps), lane(4)
        return str(Block(self.kernel, 4).assign(variable, x, index))

    def store(self) -> str:
        rows, columns = self.products[0].shape
        block = Block(self.kernel, 1, {x: Value(f"total{number}", 1) for number, x in enumerate(self.products)})
        return str(block.store(self.kernel.group.outputs, (index_symbol("m", rows), index_symbol("n", columns))))

    def _parameters(self, product: int) -> list[tuple[str, Tensor]]:
        return list(zip(("scale", "zero"), self.products[product].inputs[2:4], strict=True))

    def _stored(self, product: int) -> list[tuple[str, Tensor]]:
        return [(kind, x) for kind, x in self._parameters(product) if not is_literal(x)]


def matrix_vector_fits(target: Target) -> bool:
    """Whether local memory has room for the sums of two products and a norm."""
    return 3 * _LINE_BYTES * min(_ITEMS, target.group_size) <= target.local_bytes


def render_matrix_vector(group: Group, setting: Setting) -> Rendered:
    kernel, target = Kernel(group, setting), setting.target
    hooks, items = VectorHooks(kernel), min(_ITEMS, target.group_size)
    (rows, columns), products, weights = map(int, group.anchors[0].shape), len(group.anchors), hooks.op.weights
    team = min(2 ** (hooks.steps - 1).bit_length(), max(items // _TEAMS, 1))
    teams = items // team
    most = min(_ACROSS, target.local_bytes // (_LINE_BYTES * items) - 1) // products
    across = 2 ** (most.bit_length() - 1)
    while across > 1 and rows * columns * team < across * target.cores * _BUSY_ITEMS:
        across //= 2
    return kernel.render(
        "gpu/matrix_vector",
        rows * math.ceil(columns / (teams * across)),
        items,
        hooks=hooks,
        weights=weights,
        has_whole_zeros=all(is_integer(x.inputs[3].dtype) for x in group.anchors),
        as_denormals=weights.bits <= 8 and target.has_quick_denormals,
        per_word=weights.per_word(WORD),
        epsilon=literal(hooks.op.epsilon, FLOAT32),
        items=items,
        team=team,
        across=across,
        few=min(across, max(_FEW * target.gpu_costs.most_sums // 64 // products, 1)),
        rows=rows,
        columns=columns,
        steps=hooks.steps,
        pieces=hooks.pieces,
        quads=hooks.terms // 4,
    )
