"""A matrix product's sizes, and the tile of its result that one work-group computes."""

from typing import Literal, NamedTuple, TypeAlias

Precision: TypeAlias = Literal["fp32", "tf32", "fp16"]
FMA = "fma"  # the unit of a tile that uses ordinary multiply-adds


class Problem(NamedTuple):
    """`batch` products of [rows, taps × run] by [taps × run, columns]. Only matrix units take other than fp32."""

    batch: int
    rows: int
    columns: int
    taps: int
    run: int
    operands: Precision = "fp32"
    transposed: bool = False  # whether a GPU reads the left side across its rows, as in a gradient of weights

    @property
    def terms(self) -> int:
        return self.taps * self.run


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int = 1  # how much of the sum a GPU stages in local memory at once
    part_rows: int = 0  # the part that one work-item holds in registers; with a matrix unit, one warp
    part_columns: int = 0
    split_k: int = 1  # parts of the sum, each for a team of work-items; with a matrix unit, for a work-group
    stages: int = 2  # buffers in local memory
    unit: str = FMA  # or the name of a `MatrixUnit`
