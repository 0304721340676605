"""The tiles that a device can run, ranked by a model of what each costs. Measured results override the ranking."""

from __future__ import annotations

import math
from collections.abc import Sequence

from onnxcl.graph.tiles import Problem, Tile
from onnxcl.plan.target import Target

CPU_CACHE_BYTES = 512 * 1024  # what may be expected to stay in a core's second-level cache
RELAY_SIZES, RELAY_LOCAL_BYTES = (128, 256), 75_000  # of the work-groups that can share a launch, three to a core
_BRIEF, _BRIEF_FMA = 17000, 12000  # cycles: longer products lose more in a relay, by sharing cores, than they gain
_BRIEF_RELAYED = 22000  # likewise, by `_relayed_cycles`
_RELAYED_RESULTS = 6144  # for each core: the most that this was fitted to
_CROWD_ITEMS, _CROWD_STAGES = 128, 3  # of the work-groups of a crowd, so that a core holds two
_CROWD_GROUPS = 4  # for each core. More would end more evenly, but each stores a tile that has to be added up
_ALONE = 3000  # cycles that are lost by ending a relay
_REGISTERS = 65536  # of a GPU's core
_CPU_TERMS, _GPU_TERMS = 1024, 128  # of a part of a split sum: the best on a CPU, and the fewest on a GPU
# Forms for devices with small work-groups. The model was not fitted to them, so it charges them a third more.
_ONE_WAVE = [(64, 32, 8, 8), (64, 32, 8, 4), (32, 64, 4, 8), (32, 32, 8, 4), (32, 16, 4, 4)]
_SLICE_STEPS = 3  # the fewest for a work-group that shares its tile
_LAUNCH, _CPU_LAUNCH = 7000, 20000  # cycles
_BYTES_PER_CYCLE = 10  # that a core moves
_CPU_BYTES_PER_CYCLE = 6  # of weights, which come from memory that all cores share
_CPU_ENDS = 12  # starting and storing a tile takes as long as this many terms


def choose_tile(problem: Problem, target: Target) -> Tile:
    ranked, measured = rank_tiles(problem, target), target.tuned.get(problem)
    if in_crowd(problem, target):  # which keeps every core busy, so all that counts is how much is fetched
        alike = [tile for tile in ranked if tile.items == _CROWD_ITEMS and tile.stages <= _CROWD_STAGES]
        return min(alike or ranked, key=lambda x: (_tile_count(x, problem) * (x.rows + x.columns), -x.stages))
    if measured is not None and measured in ranked:
        return measured
    if is_relayed(ranked[0], problem, target):
        return min(ranked, key=lambda tile: _relayed_cycles(tile, problem, target))
    return ranked[0]


def in_crowd(problem: Problem, target: Target) -> bool:
    """Whether a gradient of weights on tensor cores counts on the others to fill the device."""
    return target.share < 1 and problem.transposed and problem.operands != "fp32"


def is_relayed(tile: Tile, problem: Problem, target: Target) -> bool:
    """Whether a product on tensor cores will be a step of a relay, where timing it apart would mislead."""
    return target.has_ordering and is_brief(tile, problem, target) and _relayed_cycles(tile, problem, target) < math.inf


def cycles(problem: Problem, target: Target) -> float:
    """About how long a product takes, for choosing between two ways to compute the same thing."""
    tile = rank_tiles(problem, target)[0]
    if target.backend == "gpu":
        return _gpu_cycles(tile, problem, target)
    terms = problem.taps * problem.run
    weights = 4 * problem.batch * terms * problem.columns
    work = _cpu_cost(tile, problem, target) * (terms + _CPU_ENDS) / (2 * target.cores)
    return math.hypot(work, weights / _CPU_BYTES_PER_CYCLE)  # prefetching hides most of the smaller one


def is_brief(tile: Tile, problem: Problem, target: Target) -> bool:
    """Whether a GPU takes little longer over a product than the host over its launch."""
    limit = _BRIEF_FMA if tile.unit == "fma" else _BRIEF
    return _gpu_cycles(tile, problem, target) < limit or _relayed_cycles(tile, problem, target) < _BRIEF_RELAYED


def cycles_to_move(size: int, target: Target) -> float:
    """Likewise for a kernel that reads and writes `size` bytes in all."""
    if target.backend == "gpu":
        return _LAUNCH + size / (_BYTES_PER_CYCLE * target.cores)
    return _CPU_LAUNCH + size / (_BYTES_PER_CYCLE * target.cores)


def choose_parts(problem: Problem, counts: Sequence[int], target: Target) -> int:
    """Into how many parts to split the sum, of those `counts` that divide it, or 1."""
    terms = problem.taps * problem.run
    if target.backend == "cpu":  # so that a panel stays in the cache
        return min([1, *counts], key=lambda count: abs(terms / count - _CPU_TERMS)) if terms > 2 * _CPU_TERMS else 1
    counts = [1, *(count for count in counts if terms >= count * _GPU_TERMS)]
    if in_crowd(problem, target):
        tiles, wanted = _tile_count(choose_tile(problem, target), problem), _CROWD_GROUPS * target.cores * target.share
        return min(counts, key=lambda count: abs(math.log(count * tiles / wanted)))

    def cost(count: int) -> float:
        each = {"taps": problem.taps // count} if problem.taps > 1 else {"run": problem.run // count}
        part = problem._replace(batch=problem.batch * count, **each)  # type: ignore[arg-type]
        adding = cycles_to_move(8 * part.batch * part.rows * part.columns, target)
        return cycles(part, target) + (count > 1) * adding

    return min(counts, key=cost)


def rank_tiles(problem: Problem, target: Target) -> list[Tile]:
    """The most promising first."""
    if target.backend == "cpu":
        return sorted(_cpu_tiles(problem, target), key=lambda tile: _cpu_cost(tile, problem, target))
    tiles = _gpu_tiles() if problem.operands == "fp32" else _tensor_tiles(problem, target)
    fitting = (tile for tile in tiles if tile.items <= target.group_size and tile.local_bytes <= target.local_bytes)
    return sorted(fitting, key=lambda tile: _gpu_cycles(tile, problem, target) + _ALONE * breaks_relay(tile, target))


def breaks_relay(tile: Tile, target: Target) -> bool:
    """Whether a tile needs a launch of its own where most others would not."""
    is_usual = tile.items == RELAY_SIZES[tile.unit == "fma"] and tile.local_bytes <= RELAY_LOCAL_BYTES
    return target.has_ordering and not is_usual


def _cpu_tiles(problem: Problem, target: Target) -> list[Tile]:
    """Every tile whose sums, one row of weights and one broadcast value fit the vector registers."""
    return [
        Tile(rows, vectors * target.lanes)
        for vectors in (*[8] * (problem.rows == 1), 4, 3, 2, 1)
        for rows in range(1, min((target.registers - vectors - 1) // vectors, 12, problem.rows) + 1)
    ]


def _cpu_cost(tile: Tile, problem: Problem, target: Target) -> float:
    vectors = tile.columns // target.lanes
    # A step is bound by its multiplications or by their latency, and slowed a little by each load.
    step = max(tile.rows * vectors, 8) + 0.5 * (tile.rows + vectors)
    if problem.taps * problem.run * tile.columns * 4 > CPU_CACHE_BYTES:
        step += vectors
    # Whole panels of whole cache lines can be stored in wide pieces, and packed by the kernel that computes them.
    is_even = problem.columns % tile.columns == 0 and tile.columns % 16 == 0
    return _tile_count(tile, problem) * step * (1 if is_even else 1.06)


def _gpu_tiles() -> list[Tile]:
    whole = [(128, 128, 8, 8), (128, 64, 8, 8), (64, 128, 8, 8), (64, 64, 8, 8), (128, 32, 8, 4), (64, 64, 8, 4)]
    whole += [(128, 16, 4, 4), (64, 32, 4, 4), (32, 32, 4, 4), (16, 16, 4, 4)]
    whole += _ONE_WAVE
    return [
        *(Tile(rows, columns, depth, down, across) for rows, columns, down, across in whole for depth in (8, 16)),
        Tile(64, 64, 32, 8, 4, slices=2),
        Tile(64, 32, 32, 8, 4, slices=4),
        Tile(64, 32, 32, 4, 4, slices=2),
        Tile(32, 32, 32, 4, 4, slices=4),
        Tile(32, 32, 64, 4, 4, slices=4),
        Tile(32, 32, 64, 8, 4, slices=8),
        Tile(16, 32, 64, 4, 4, slices=8),
        Tile(16, 16, 64, 4, 4, slices=16),
        Tile(16, 16, 128, 4, 4, slices=16),
        Tile(4, 4, 4, 4, 4),
    ]


def _tensor_tiles(problem: Problem, target: Target) -> list[Tile]:
    unit = max(target.units, key=("twin", "mma", "wgmma").index)
    if problem.transposed:
        unit = "mma" if unit == "wgmma" else unit  # whose operands, in tf32, must lie along the sum
        shapes = [(128, 128, 64, 64), (128, 128, 64, 32), (128, 64, 64, 32), (64, 128, 32, 64), (192, 64, 96, 32)]
        shapes += [(64, 64, 32, 32), (32, 64, 32, 32), (64, 32, 32, 32)]
    elif unit == "wgmma":
        sizes = [(rows, columns) for rows in (64, 128) for columns in (32, 64, 96, 128, 192, 256)]
        shapes = [(rows, columns, 16, columns) for rows, columns in (*sizes, (192, 64), (192, 128), (192, 192))]
        shapes += [(256, 64, 32, 64), (256, 128, 32, 128), (256, 128, 16, 128), (128, 64, 32, 64), (128, 128, 32, 128)]
    else:
        shapes = [(128, 128, 64, 64), (128, 64, 64, 32), (128, 32, 32, 32), (64, 64, 32, 32), (64, 32, 16, 32)]
        shapes += [(32, 32, 16, 32)]
    depth = 64 if problem.operands == "fp16" else 32  # a row of 128 bytes
    steps, tiles = _count(problem.taps * problem.run, depth), list[Tile]()
    for rows, columns, down, across in shapes:
        whole = Tile(rows, columns, depth, down, across, unit=unit)
        most = 1 if problem.transposed else min(steps // _SLICE_STEPS, 3 * target.cores // _tile_count(whole, problem))
        for slices in (1, *(slices for slices in (2, 3, 4, 5, 6, 8) if slices <= most)):
            deepest = max(_count(steps, slices), 2)
            tiles += [whole._replace(slices=slices, stages=min(stages, deepest)) for stages in (2, 3, 4, 6)]
    return list(dict.fromkeys(tiles))


def _gpu_cycles(tile: Tile, problem: Problem, target: Target) -> float:
    """A step takes its work or its wait for memory, which the groups that are resident on a core hide from each other.

    The constants are fitted to kernel times of ResNet50, VGG16, MobileNetV2 and BERT on Hopper.
    """
    return (_fma_cycles if tile.unit == "fma" else _tensor_cycles)(tile, problem, target)


def _fma_cycles(tile: Tile, problem: Problem, target: Target) -> float:
    area, part = tile.rows * tile.columns, tile.part_rows * tile.part_columns
    per_core, steps = _count(_tile_count(tile, problem), target.cores), problem.taps * _count(problem.run, tile.depth)
    resident = min(per_core, max(_REGISTERS // (tile.items * (part + 66)), 1))
    work = area * tile.depth / 356 * (1 + 2.6 * (tile.part_rows + tile.part_columns) / part)
    work += 0.184 * (tile.rows + tile.columns) * tile.depth + tile.items
    wait = (252 + 1.55 * part * tile.depth / tile.slices) / resident + 0.53 * work
    is_guess = tile.slices == 1 and (tile.rows, tile.columns, tile.part_rows, tile.part_columns) in _ONE_WAVE
    return (1 + is_guess / 3) * per_core * (steps * max(work, wait) + 0.176 * area + (2480 + 0.212 * area) / resident)


def _tensor_cycles(tile: Tile, problem: Problem, target: Target) -> float:
    """The work of a step is mostly that of fetching its rows and columns."""
    area, groups = tile.rows * tile.columns, _tile_count(tile, problem) * tile.slices
    per_core = _count(groups, target.cores)
    steps = _slice_steps(tile, problem)
    room = max(target.local_bytes + 23_000, 100_000) // (tile.local_bytes + 1024)
    resident = min(per_core, max(min(room, _REGISTERS // (area + 40 * tile.items)), 1))
    work = max(2.7 * tile.rows + 1.4 * tile.columns, area / (86 if tile.unit == "wgmma" else 17))
    wait = 810 / (tile.stages - 1) + 150 + work * (0.07 * (tile.stages < 4) + problem.transposed)
    wait = wait / resident + work * (0.97 if tile.stages == 2 else 0.84)
    ends = 320 + 0.095 * area + (tile.slices > 1) * (1200 + 0.11 * area * tile.slices)
    exchange = (tile.slices > 1) * 0.25 * area * groups / target.cores
    return per_core * (steps * max(work, wait) + 0.11 * area + ends / resident) + exchange


def _relayed_cycles(tile: Tile, problem: Problem, target: Target) -> float:
    """In a relay the first weights arrive early, but work-groups land on cores by chance, and share their bandwidth.

    The constants are fitted to the times between the ends of the steps of ResNet50, MobileNetV2 and BERT at batch 1.
    """
    is_small = problem.batch * problem.rows * problem.columns <= _RELAYED_RESULTS * target.cores
    if tile.unit != "wgmma" or breaks_relay(tile, target) or not is_small:
        return math.inf
    area, per_core = tile.rows * tile.columns, _tile_count(tile, problem) * tile.slices / target.cores
    steps = _slice_steps(tile, problem)
    alone = steps * (3.25 * (tile.rows + tile.columns) + 520 / (tile.stages - 1)) + 0.38 * area
    alone += (tile.slices > 1) * (2700 + 0.07 * area * tile.slices)
    return alone * (1 + per_core / 3) * (1.3 if per_core > 2 else 1)


def _slice_steps(tile: Tile, problem: Problem) -> int:
    return _count(_count(problem.taps * problem.run, tile.depth), tile.slices)


def _tile_count(tile: Tile, problem: Problem) -> int:
    return problem.batch * _count(problem.rows, tile.rows) * _count(problem.columns, tile.columns)


def _count(size: int, step: int) -> int:
    return -(-size // step)
