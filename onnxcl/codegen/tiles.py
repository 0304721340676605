"""The tile of a contraction's result that one work-group computes, and the rules that choose it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from onnxcl.plan.target import Target


class Problem(NamedTuple):
    """`batch` products of [rows, taps × run] by [taps × run, columns]."""

    batch: int
    rows: int
    columns: int
    taps: int
    run: int


@dataclass(frozen=True)
class Tile:
    rows: int
    columns: int
    depth: int = 1  # how much of a run is staged at once; runs are padded to a multiple of it
    item_rows: int = 0  # the part that one work-item of a GPU holds in registers
    item_columns: int = 0
    slices: int = 1  # teams of work-items that share the depth, when there are too few tiles to fill a GPU

    @property
    def items(self) -> int:
        return self.rows // self.item_rows * (self.columns // self.item_columns) * self.slices

    @property
    def local_floats(self) -> int:
        staged = 2 * self.depth * (self.rows + 4 + self.columns)
        return max(staged, self.slices * self.rows * self.columns if self.slices > 1 else 0)


CPU_CACHE_BYTES = 512 * 1024  # what may be expected to stay in a core's second-level cache


def choose_tile(problem: Problem, target: Target) -> Tile:
    if target.skeleton == "cpu":
        return min(cpu_tiles(problem, target), key=lambda tile: _cpu_cost(tile, problem, target))
    return min(gpu_tiles(target), key=lambda tile: _gpu_cost(tile, problem, target))


def cpu_tiles(problem: Problem, target: Target) -> list[Tile]:
    """Every tile whose sums, one row of weights and one broadcast value fit the vector registers."""
    return [
        Tile(rows, vectors * target.lanes)
        for vectors in (4, 3, 2, 1)
        for rows in range(1, min((target.registers - vectors - 1) // vectors, 12, problem.rows) + 1)
    ]


def _cpu_cost(tile: Tile, problem: Problem, target: Target) -> float:
    vectors = tile.columns // target.lanes
    # A step is bound by its multiplications or by their latency, and slowed a little by each load.
    step = max(tile.rows * vectors, 8) + 0.5 * (tile.rows + vectors)
    if problem.taps * problem.run * tile.columns * 4 > CPU_CACHE_BYTES:
        step += vectors
    return _count(problem.rows, tile.rows) * _count(problem.columns, tile.columns) * step


def gpu_tiles(target: Target) -> list[Tile]:
    shapes = [
        *((128, 128, depth, 8, 8, 1) for depth in (8, 16)),
        *((128, 64, depth, 8, 8, 1) for depth in (8, 16)),
        *((128, 32, depth, 8, 4, 1) for depth in (8, 16)),
        *((64, 64, depth, 8, 4, 1) for depth in (8, 16)),
        (128, 16, 8, 4, 4, 1),
        (64, 32, 16, 4, 4, 1),
        (64, 32, 32, 4, 4, 2),
        (32, 32, 32, 4, 4, 4),
        (16, 32, 64, 4, 4, 8),
        (16, 16, 64, 4, 4, 16),
        (32, 32, 8, 4, 4, 1),
        (16, 16, 8, 4, 4, 1),
        (4, 4, 4, 4, 4, 1),
    ]
    tiles = [Tile(*shape) for shape in shapes]
    return [tile for tile in tiles if tile.items <= target.group_size and 4 * tile.local_floats <= target.local_bytes]


def _gpu_cost(tile: Tile, problem: Problem, target: Target) -> float:
    tiles = problem.batch * _count(problem.rows, tile.rows) * _count(problem.columns, tile.columns)
    steps = problem.taps * _count(problem.run, tile.depth)
    per_core = _count(tiles, target.cores)
    work = tile.rows * tile.columns * tile.depth / 128
    work *= 1 + 2 * (tile.item_rows + tile.item_columns) / (tile.item_rows * tile.item_columns)
    work += (tile.rows + tile.columns) * tile.depth / 16
    return steps * max(per_core * work, work + 500)


def _count(size: int, step: int) -> int:
    return -(-size // step)
