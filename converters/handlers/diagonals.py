"""The diagonals of matrices. Diagonal 0 is the main one, and those above it are positive."""

from dataclasses import dataclass

import numpy as np

from onnxcl.converters.handlers.values import Value, translates


@translates("MatrixBandPart")
def band_part(x: Value, below: Value, above: Value) -> Value:
    """A negative number of diagonals stands for all."""
    for count, sign, upper in ((below.cast(np.int64), -1, 1), (above.cast(np.int64), 1, 0)):
        if (known := count.known) is None:
            x = x.apply("Trilu", (count < 0).where(x.apply("Size"), count) * sign, upper=upper)
        elif known >= 0:
            x = x.apply("Trilu", count * sign, upper=upper)
    return x


@dataclass(frozen=True)
class _Band:
    """The diagonals from `high` down to `low`, packed as the rows of a tensor. A single one needs no axis for that."""

    low: Value
    high: Value
    align: str  # the side at which a short row starts: first for those above the main diagonal, then for those below

    @classmethod
    def of(cls, x: Value, k: Value | None, align: str) -> "_Band":
        ends = x.constant([0]) if k is None else k.cast(np.int64).reshape(-1)
        return cls(ends.entry(0), ends.part(-1, 2), align)

    @property
    def count(self) -> Value:
        return self.high - self.low + 1

    @property
    def extra_axes(self) -> Value:
        return (self.high - self.low).at_most(1)

    def longest(self, rows: Value, columns: Value) -> Value:
        return (rows - (0 - self.high).at_least(0)).at_most(columns - self.low.at_least(0))

    def extent(self, diagonal: Value, rows: Value, columns: Value) -> tuple[Value, Value]:
        """Where these diagonals start in their rows, and their lengths."""
        length = _Band(diagonal, diagonal, self.align).longest(rows, columns)
        spare = self.longest(rows, columns) - length
        above, below = (spare if side == "RIGHT" else spare.constant(0) for side in self.align.split("_"))
        return (diagonal > 0).where(above, (diagonal < 0).where(below, above.at_most(below))), length

    def written(self, packed: Value, background: Value, rows: Value, columns: Value) -> Value:
        row, column = rows.count_up().unsqueeze(1), columns.count_up()
        diagonal, width = column - row, packed.size(-1)
        if self.count.known == 1:  # each column has one element at most, so nothing need be looked up
            before = self.low.at_least(0)
            line = packed.apply("Pad", packed.vector(before, columns - width - before), None, [-1])
            return diagonal.equal(self.low).where(line.unsqueeze(-2), background)
        start, _ = self.extent(diagonal, rows, columns)
        inside = (diagonal >= self.low) & (diagonal <= self.high)
        places = inside.where((self.high - diagonal) * width + start + row.at_most(column), 0)
        flat = packed.reshape(_leading(packed, self.extra_axes + 1), self.count * width)
        # One more element gives the places outside the band something to read, even if the band is empty.
        return inside.where(flat.apply("Pad", [0, 1], None, [-1]).apply("Gather", places, axis=-1), background)


def _leading(x: Value, dropped: Value) -> Value:
    """The sizes of all but the last few axes."""
    return x.sizes().part(0, 0 - dropped) if (known := dropped.known) is None else x.sizes(0, -known.item())


@translates("MatrixDiag", "MatrixDiagV2", "MatrixDiagV3")
def from_diagonals(packed: Value, *options: Value, align: str = "LEFT_LEFT") -> Value:
    """Of the sizes that are -1, one alone is as small as it can be, and both make a square."""
    if not options:
        rows = packed.size(-1)
        return _Band.of(packed, None, align).written(packed, packed.constant(0, packed.dtype), rows, rows)
    k, rows, columns, fill = options
    band, rows, columns = _Band.of(packed, k, align), rows.cast(np.int64), columns.cast(np.int64)
    tall, wide = packed.size(-1) + (0 - band.high).at_least(0), packed.size(-1) + band.low.at_least(0)
    square = ((rows < 0) & (columns < 0)).where(tall.apply("Max", wide), 0)
    return band.written(packed, fill, tall.apply("Max", rows, square), wide.apply("Max", columns, square))


@translates("MatrixSetDiag", "MatrixSetDiagV2", "MatrixSetDiagV3")
def set_diagonals(x: Value, packed: Value, k: Value | None = None, *, align: str = "LEFT_LEFT") -> Value:
    return _Band.of(x, k, align).written(packed, x, x.size(-2), x.size(-1))


@translates("MatrixDiagPart", "MatrixDiagPartV2", "MatrixDiagPartV3")
def diagonals(x: Value, k: Value | None = None, fill: Value | None = None, *, align: str = "LEFT_LEFT") -> Value:
    band, batch, rows, columns = _Band.of(x, k, align), x.sizes(0, -2), x.size(-2), x.size(-1)
    diagonal, width = (band.high - band.count.count_up()).unsqueeze(1), band.longest(rows, columns)
    start, length = band.extent(diagonal, rows, columns)
    step = width.count_up() - start
    inside = (step >= 0) & (step < length)
    places = inside.where((step + (0 - diagonal).at_least(0)) * columns + step + diagonal.at_least(0), 0)
    packed = x.reshape(batch, rows * columns).apply("Gather", places, axis=-1)
    packed = packed if fill is None else inside.where(packed, fill)
    return packed.reshape(batch, band.count.part(0, band.extra_axes), width)


@translates("Diag")
def tensor_from_diagonal(x: Value) -> Value:
    return from_diagonals(x.reshape(-1)).reshape(x.sizes(), x.sizes())


@translates("DiagPart")
def tensor_diagonal(x: Value) -> Value:
    half = x.sizes(x.rank // 2)
    return diagonals(x.reshape(half.product(), half.product())).reshape(half)
