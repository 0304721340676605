"""The tiles that a device can run, ranked by the cost model. Measured results override the ranking."""

import math
from collections.abc import Sequence
from dataclasses import replace

from onnxcl.codegen.cost_model import (
    breaks_relay,
    count_tiles,
    cpu_cycles,
    cpu_step_cost,
    cycles_to_move,
    gpu_cycles,
    is_relayed,
    relayed_cycles,
)
from onnxcl.codegen.portable_tiles import LAST_RESORT, LOCAL_TILES, portable_tiles
from onnxcl.graph.halves import Half
from onnxcl.graph.tiles import PLAIN_UNITS, SUB_GROUP, Problem, Tile
from onnxcl.plan.target import Target

_CPU_TERMS, _GPU_TERMS = 1024, 128  # of a part of a split sum: the best on a CPU, and the fewest on a GPU
_MOST_CPU_ROWS = 12
_SHARED_WEIGHTS, _USUAL_ROWS = 2**18, 120  # the second is a multiple of most bands
_LEAST_SPLIT_STEPS = 3  # for a work-group that computes a part of a tile's sum
_MOST_SPLIT_GROUPS = 3  # for each core


def choose_tile(problem: Problem, target: Target) -> Tile:
    ranked, measured = rank_tiles(problem, target), target.tuned.get(problem)
    if is_grouped(problem, target):  # then every core is busy, and all that counts is how much is fetched
        limits = target.gpu_costs.grouped
        alike = [tile for tile in ranked if target.work_items(tile) == limits.items and tile.stages <= limits.stages]
        return min(alike or ranked, key=lambda x: (count_tiles(x, problem) * (x.rows + x.columns), -x.stages))
    if measured is not None and measured in ranked:
        return measured
    if is_relayed(ranked[0], problem, target):
        return min(ranked, key=lambda tile: relayed_cycles(tile, problem, target))
    return ranked[0]


def choose_integer_tile(problem: Problem, target: Target) -> Tile:
    """`problem` counts words, which cost what floats do. But a CPU may need a register for each product."""
    return choose_tile(problem, replace(target, registers=target.registers - 1))


def is_grouped(problem: Problem, target: Target) -> bool:
    """Whether a gradient of weights on a matrix unit counts on the others to fill the device."""
    return target.grouped_fraction < 1 and problem.transposed and problem.operands == "tf32"


def cycles(problem: Problem, target: Target) -> float:
    """About how long a product takes, for choosing between two ways to compute the same thing."""
    tile = rank_tiles(problem, target)[0]
    if target.backend == "cpu":
        return cpu_cycles(tile, problem, target)
    if target.gpu_costs.fma is not None or target.is_on_unit(tile):
        return gpu_cycles(tile, problem, target)
    # Tiles are timed with their weights in the cache, and many GPUs have slow memory.
    weight_bytes = (4 if problem.operands == "fp32" else 2) * problem.batch * problem.terms * problem.columns
    return math.hypot(gpu_cycles(tile, problem, target), weight_bytes / target.gpu_costs.bytes_per_cycle / target.cores)


def prefers_halves(problem: Problem, half: Half, target: Target) -> bool:
    """Whether a product of floats is quicker on the portable templates for 16 bits."""
    halves = problem._replace(operands=half)
    if target.backend == "cpu" or not (tiles := rank_tiles(halves, target)):
        return False
    if target.options.units is not None:
        return True
    return gpu_cycles(tiles[0], halves, target) < gpu_cycles(rank_tiles(problem, target)[0], problem, target)


def choose_parts(problem: Problem, counts: Sequence[int], target: Target) -> int:
    """Into how many parts to split the sum, of those `counts` that divide it, or 1."""
    if target.backend == "cpu":  # so that a panel stays in the cache
        if problem.terms <= 2 * _CPU_TERMS:
            return 1
        return min([1, *counts], key=lambda count: abs(problem.terms / count - _CPU_TERMS))
    counts = [1, *(count for count in counts if problem.terms >= count * _GPU_TERMS)]
    if is_grouped(problem, target):
        tiles = count_tiles(choose_tile(problem, target), problem)
        wanted = target.gpu_costs.grouped.groups_per_core * target.cores * target.grouped_fraction
        return min(counts, key=lambda count: abs(math.log(count * tiles / wanted)))

    def cost(count: int) -> float:
        if count == 1:
            return cycles(problem, target)
        part = problem._replace(batch=problem.batch * count)
        part = part._replace(taps=part.taps // count) if part.taps > 1 else part._replace(run=part.run // count)
        return cycles(part, target) + cycles_to_move(8 * part.batch * part.rows * part.columns, target)

    return min(counts, key=cost)


def rank_tiles(problem: Problem, target: Target) -> list[Tile]:
    """The most promising first."""
    if target.backend == "cpu":
        return _ranked_for_cpu(problem, target)

    def cost(tile: Tile) -> float:
        ending = target.gpu_costs.relays.ending if breaks_relay(tile, target) else 0
        return gpu_cycles(tile, problem, target) + ending

    if problem.operands != "fp32" and target.units:
        return sorted(filter(target.fits, _unit_tiles(problem, target)), key=cost)
    if target.gpu_costs.fma is not None:
        return sorted(filter(target.fits, LOCAL_TILES), key=cost) if problem.operands == "fp32" else []
    ranked = sorted(_usable_tiles(problem, target), key=cost)
    if problem.operands != "fp32":
        return ranked
    # The rest are left for tuning, which checks their results itself.
    ranked = ranked or [LAST_RESORT]
    return [*ranked, *(tile for tile in LOCAL_TILES if tile not in ranked and target.fits(tile))]


def _usable_tiles(problem: Problem, target: Target) -> list[Tile]:
    """The portable tiles that suit a product: once the device is calibrated, only those that passed."""
    tiles = portable_tiles(problem.operands, target)
    if measured := target.gpu_costs.measured:
        passed = {x.tile for x in measured if x.operands == problem.operands}
        tiles = [tile for tile in tiles if tile in passed]
    if problem.transposed:
        unable = (SUB_GROUP,) if problem.operands == "fp32" else PLAIN_UNITS
        tiles = [tile for tile in tiles if tile.unit not in unable and tile.part_rows % 4 == 0]
    names = {name.removeprefix("emulated ") for name in target.options.units or ()}
    asked = [tile for tile in tiles if tile.unit in names]
    return asked or tiles


def _ranked_for_cpu(problem: Problem, target: Target) -> list[Tile]:
    """A large matrix gets the same panels whatever the number of rows, so that the plans of a model share it."""

    def by_cost(problem: Problem) -> list[Tile]:
        return sorted(_cpu_tiles(problem, target), key=lambda tile: cpu_step_cost(tile, problem, target))

    if problem.batch > 1 or problem.taps > 1 or problem.run * problem.columns <= _SHARED_WEIGHTS:
        return by_cost(problem)
    columns = by_cost(problem._replace(rows=_USUAL_ROWS))[0].columns
    return sorted(by_cost(problem), key=lambda tile: tile.columns != columns)


def _cpu_tiles(problem: Problem, target: Target) -> list[Tile]:
    """Every tile whose sums, one row of weights and one broadcast value fit the vector registers."""
    tiles = []
    for vectors in (8, 4, 3, 2, 1) if problem.rows == 1 else (4, 3, 2, 1):
        most_rows = min((target.registers - vectors - 1) // vectors, _MOST_CPU_ROWS, problem.rows)
        tiles += [Tile(rows, vectors * target.lanes) for rows in range(1, most_rows + 1)]
    return tiles


def _unit_tiles(problem: Problem, target: Target) -> list[Tile]:
    unit = next(unit for unit in reversed(target.units) if unit.transposed_shapes or not problem.transposed)
    depth = unit.row_bytes // (2 if problem.operands == "fp16" else 4)
    steps, tiles = math.ceil(problem.terms / depth), list[Tile]()
    for rows, columns, down, across in unit.transposed_shapes if problem.transposed else unit.shapes:
        whole = Tile(rows, columns, depth, down, across, unit=unit.name)
        most = min(steps // _LEAST_SPLIT_STEPS, _MOST_SPLIT_GROUPS * target.cores // count_tiles(whole, problem))
        splits = [] if problem.transposed else [split for split in (2, 3, 4, 5, 6, 8) if split <= most]
        for split in (1, *splits):
            deepest = max(math.ceil(steps / split), 2)
            tiles += [whole._replace(split_k=split, stages=min(stages, deepest)) for stages in (2, 3, 4, 6)]
    return list(dict.fromkeys(tiles))
