"""Ways through a shape, as loops over vectors."""

from collections.abc import Iterator
from dataclasses import dataclass

from onnxcl.codegen.block import lane
from onnxcl.graph.dims import Dim, Shape, divide, hint, index_symbol, multiple_of, product, same
from onnxcl.graph.indexing import unflatten


@dataclass(frozen=True)
class Walk:
    """A way through a shape: a loop for each of the first `lead` axes, and the rest as a run of vectors and a tail."""

    prefix: str
    shape: Shape
    lead: int
    lanes: int
    strip: int = 1  # neighbours along the innermost loop that are taken together
    is_tiled: bool = False  # whether a loop goes through them, for each vector. Otherwise they are spelled out

    @property
    def loops(self) -> list[tuple[str, Dim]]:
        loops = [
            (f"{self.prefix}{axis}", size) for axis, size in enumerate(self.shape[: self.lead]) if not same(size, 1)
        ]
        if loops:
            name, size = loops[-1]
            loops[-1] = name, divide(size, self.strip)[0]
        return loops

    @property
    def lines(self) -> Dim:
        return product(size for _, size in self.loops)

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

    def index(self, lanes: int, neighbour: Dim = 0) -> Shape:
        """The position that the loop variables stand for, in the body or in the tail."""
        neighbour = index_symbol("neighbour", self.strip) if self.is_tiled else neighbour
        step = index_symbol(self.prefix, self.count(lanes))
        offset = step * lanes + lane(lanes) if lanes == self.lanes else self.vectors * self.lanes + step
        positions = {name: index_symbol(name, size) for name, size in self.loops}
        if positions:
            innermost = self.loops[-1][0]
            positions[innermost] = positions[innermost] * self.strip + neighbour
        leading = (positions.get(f"{self.prefix}{axis}", 0) for axis in range(self.lead))
        return (*leading, *unflatten(offset, self.shape[self.lead :]))

    def place(self, line: str, lines: Dim) -> list[tuple[str, Dim]]:
        """The leading loops' variables, given the variable `line` that counts through them all."""
        index = unflatten(index_symbol(line, lines), tuple(size for _, size in self.loops))
        return [(name, position) for (name, _), position in zip(self.loops, index, strict=True)]


def scalar_walk(prefix: str, shape: Shape) -> Walk:
    return Walk(prefix, shape, max((axis for axis, size in enumerate(shape) if not same(size, 1)), default=0), 1)


def vector_walks(plain: Walk, widest: int) -> Iterator[Walk]:
    for lead in range(plain.lead + 1):
        if same(plain.shape[lead : lead + 1], (1,)):
            continue
        run = product(plain.shape[lead:])
        fitting = [lanes for lanes in (16, 8, 4) if lanes <= min(widest, hint(run))]
        # On a short run, a narrower vector that leaves no tail beats a wide one that does.
        for lanes in sorted(fitting, key=lambda lanes: hint(run) < 8 * lanes and not multiple_of(run, lanes)):
            yield Walk(plain.prefix, plain.shape, lead, lanes)
