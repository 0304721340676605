"""A matrix product's sizes, and the tile of its result that one work-group computes."""

from __future__ import annotations

from typing import Literal, NamedTuple, TypeAlias

Precision: TypeAlias = Literal["fp32", "tf32", "fp16"]
# What multiplies: ordinary arithmetic, or NVIDIA's tensor cores by one of their two instructions. "twin" is plain C
# with the tensor cores' data layout, which lets any device check that layout.
Unit: TypeAlias = Literal["fma", "mma", "wgmma", "twin"]

SHARED_TILES = 8192  # the most in a product whose work-groups share them, since each has a counter
TALLY_WORDS = SHARED_TILES + 64  # with a relay's two, in cache lines of their own


class Problem(NamedTuple):
    """`batch` products of [rows, taps × run] by [taps × run, columns]. Only tensor cores take other than fp32."""

    batch: int
    rows: int
    columns: int
    taps: int
    run: int
    operands: Precision = "fp32"
    transposed: bool = False  # whether a GPU reads the left side across its rows, as in a gradient of weights


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int = 1  # how much of the sum a GPU stages in local memory at once
    part_rows: int = 0  # the part that one work-item holds in registers; with tensor cores, one warp
    part_columns: int = 0
    slices: int = 1  # teams that share the sum where few tiles would not fill a GPU; with tensor cores, work-groups
    stages: int = 2  # buffers in local memory
    unit: Unit = "fma"

    @property
    def items(self) -> int:
        parts = self.rows // self.part_rows * (self.columns // self.part_columns)
        return parts * (self.slices if self.unit == "fma" else 32)

    @property
    def local_bytes(self) -> int:
        if self.unit != "fma":
            return self.stages * (self.rows + self.columns) * 128 + 1024 * (self.unit == "wgmma")
        staged = self.stages * self.depth * (self.rows + 4 + self.columns + 4)
        return 4 * max(staged, self.slices * self.rows * self.columns if self.slices > 1 else 0)
