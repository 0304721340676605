"""A matrix product's sizes, and the tile of its result that one work-group computes."""

from typing import Literal, NamedTuple, TypeAlias

Precision: TypeAlias = Literal["fp32", "tf32", "fp16", "bf16"]
# The units of tiles that use ordinary multiply-adds. They differ in how work-items share their operands.
FMA = "fma"  # through local memory
DIRECT = "direct"  # through the caches
SUB_GROUP = "sub_group"  # the left one by broadcasts
PLAIN_UNITS = (FMA, DIRECT, SUB_GROUP)


class Problem(NamedTuple):
    """`batch` products of [rows, taps × run] by [taps × run, columns]. `operands` is what they are multiplied as."""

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
    depth: int = 1  # how much of the sum a GPU takes in one step
    part_rows: int = 0  # the part that one work-item holds in registers; with a matrix unit, one warp
    part_columns: int = 0
    split_k: int = 1  # parts of the sum, each for a team of work-items; with a matrix unit, for a work-group
    stages: int = 2  # buffers in local memory
    unit: str = FMA  # or another plain unit, or the name of a `MatrixUnit` or a `MatrixInstruction`
