"""About how many cycles a product takes with a given tile. The constants are the target's."""

import math

from onnxcl.codegen.portable_tiles import SMALL_SHAPES
from onnxcl.graph.tiles import FMA, PLAIN_UNITS, SUB_GROUP, Precision, Problem, Tile
from onnxcl.plan.costs import FmaCosts, TileCosts
from onnxcl.plan.target import Target

# What is assumed of a GPU until it has been calibrated. Reads are in multiplies, and the rest in cycles.
_MULTIPLIERS, _HALF_GAIN, _MATRIX_GAIN = 128, 1.5, 4
_LOCAL_READ, _CACHED_READ, _BROADCAST = 2, 5, 2
_STAGING, _STORE, _LOAD_LATENCY = 0.1, 0.2, 500


def cpu_step_cost(tile: Tile, problem: Problem, target: Target) -> float:
    """Of one term in all tiles, counted in multiplies."""
    costs, vectors = target.cpu_costs, tile.columns // target.lanes
    step = max(tile.rows * vectors, costs.multiplies_in_flight) + costs.load * (tile.rows + vectors)
    if problem.terms * tile.columns * 4 > costs.cache_bytes:
        step += vectors
    # Whole panels of whole cache lines can be stored in wide pieces, and packed by the kernel that computes them.
    is_even = problem.columns % tile.columns == 0 and tile.columns % 16 == 0
    return count_tiles(tile, problem) * step * (1 if is_even else costs.uneven_penalty)


def cpu_cycles(tile: Tile, problem: Problem, target: Target) -> float:
    costs, weight_bytes = target.cpu_costs, 4 * problem.batch * problem.terms * problem.columns
    multiplies = cpu_step_cost(tile, problem, target) * (problem.terms + costs.tile_overhead)
    work = multiplies / (costs.multiplies_per_cycle * target.cores)
    return math.hypot(work, weight_bytes / costs.weight_bytes_per_cycle)  # prefetching hides most of the smaller one


def gpu_cycles(tile: Tile, problem: Problem, target: Target) -> float:
    """A step takes its work or its wait for memory, which the resident groups hide from each other."""
    if target.is_on_unit(tile):
        return _unit_cycles(tile, problem, target)
    if (fitted := target.gpu_costs.fma) is not None:
        return _fma_cycles(tile, problem, fitted, target)
    measured = (x for x in target.gpu_costs.measured if (x.operands, x.tile) == (problem.operands, tile))
    costs = next(measured, None) or assumed_costs(problem.operands, tile, target)
    steps = problem.taps * math.ceil(problem.run / tile.depth)
    work, alone = steps * costs.step + costs.ends, steps * costs.step_latency + costs.ends_latency
    return _time_of_core(work, alone, math.ceil(count_tiles(tile, problem) / target.cores))


def _time_of_core(work: float, alone: float, groups: int) -> float:
    """The other groups on a core fill the first one's waits, and only then add to its time."""
    return work + math.hypot(work * (groups - 1), max(alone - work, 0))


def work_of_group(busy: float, alone: float, groups: int) -> float:
    """The inverse, by bisection: the work of one group, from the time of a core with that many and with one."""
    low, high = 0.0, busy / groups
    for _ in range(20):
        middle = (low + high) / 2
        low, high = (middle, high) if _time_of_core(middle, alone, groups) < busy else (low, middle)
    return max(high, busy / groups / 2)


def assumed_costs(operands: Precision, tile: Tile, target: Target) -> TileCosts:
    """For a tile that has not been timed: a rough guess for a core with 128 multipliers, which only ranks tiles."""
    area, part = tile.rows * tile.columns, tile.part_rows * tile.part_columns
    multiplies = area * tile.depth / _MULTIPLIERS
    if tile.unit not in PLAIN_UNITS:
        multiplies /= _MATRIX_GAIN
        loads = _STAGING * (tile.rows + tile.columns) * tile.depth
    else:
        read = _LOCAL_READ * target.gpu_costs.local_penalty if tile.unit == FMA else _CACHED_READ
        left_read = _BROADCAST if tile.unit == SUB_GROUP else read
        loads = multiplies * (left_read * tile.part_rows + read * tile.part_columns) / part
        loads += _STAGING * (tile.rows + tile.columns) * tile.depth if tile.unit == FMA else 0
        if operands == "fp16":
            multiplies, loads = multiplies / _HALF_GAIN, loads / _HALF_GAIN
    step, ends = multiplies + loads, _STORE * area * tile.split_k
    waits = 1 if target.staged_bytes(tile) else tile.depth // 4
    return TileCosts(operands, tile, step, ends, step + waits * _LOAD_LATENCY, ends + 4 * _LOAD_LATENCY)


def relayed_cycles(tile: Tile, problem: Problem, target: Target) -> float:
    """As a step of a relay, whose work-groups land on cores by chance. Infinite where the model does not apply."""
    costs = target.unit_of(tile).relayed_costs if target.is_on_unit(tile) else None
    results = problem.batch * problem.rows * problem.columns
    if costs is None or breaks_relay(tile, target) or results > costs.most_results * target.cores:
        return math.inf
    area, per_core = tile.rows * tile.columns, count_tiles(tile, problem) * tile.split_k / target.cores
    step = costs.line_fetch * (tile.rows + tile.columns) + costs.load_latency / (tile.stages - 1)
    alone = _steps_of_group(tile, problem) * step + costs.store * area
    if tile.split_k > 1:
        alone += costs.split_latency + costs.split_result_latency * area * tile.split_k
    return alone * (1 + per_core / costs.groups_at_half_speed) * (costs.crowding_penalty if per_core > 2 else 1)


def cycles_to_move(size: int, target: Target) -> float:
    """Of a kernel that reads and writes `size` bytes in all."""
    costs = target.gpu_costs if target.backend == "gpu" else target.cpu_costs
    return costs.launch + size / (costs.bytes_per_cycle * target.cores)


def breaks_relay(tile: Tile, target: Target) -> bool:
    """Whether a tile needs a launch of its own where most others would not."""
    limits = target.gpu_costs.relays
    usual_items = limits.unit_items if target.is_on_unit(tile) else limits.fma_items
    is_unusual = target.work_items(tile) != usual_items or target.staged_bytes(tile) > limits.local_bytes
    return is_unusual and bool(target.suits_relays or target.options.relays)


def is_brief(tile: Tile, problem: Problem, target: Target) -> bool:
    """Whether a GPU takes little longer over a product than the host over its launch."""
    limits = target.gpu_costs.relays
    if not target.is_on_unit(tile):
        return gpu_cycles(tile, problem, target) < limits.brief_fma
    relayed = target.unit_of(tile).relayed_costs
    if relayed is not None and relayed_cycles(tile, problem, target) < relayed.brief:
        return True
    return gpu_cycles(tile, problem, target) < limits.brief_unit


def is_relayed(tile: Tile, problem: Problem, target: Target) -> bool:
    """Whether a product on a matrix unit will be a step of a relay, where timing it apart would mislead."""
    return target.suits_relays and is_brief(tile, problem, target) and relayed_cycles(tile, problem, target) < math.inf


def count_tiles(tile: Tile, problem: Problem) -> int:
    return problem.batch * math.ceil(problem.rows / tile.rows) * math.ceil(problem.columns / tile.columns)


def _fma_cycles(tile: Tile, problem: Problem, costs: FmaCosts, target: Target) -> float:
    items = target.work_items(tile)
    area, part = tile.rows * tile.columns, tile.part_rows * tile.part_columns
    per_core = math.ceil(count_tiles(tile, problem) / target.cores)
    resident = min(per_core, max(target.gpu_costs.registers // (items * (part + costs.spare_registers)), 1))

    reads = costs.local_read * (tile.part_rows + tile.part_columns) / part
    work = area * tile.depth / costs.multiplies_per_cycle * (1 + reads)
    work += costs.staging * (tile.rows + tile.columns) * tile.depth + items
    latency = costs.load_latency + costs.latency_per_multiply * part * tile.depth / tile.split_k
    wait = latency / resident + costs.exposed_work * work

    steps = problem.taps * math.ceil(problem.run / tile.depth)
    ends = costs.start_latency + costs.store_latency * area
    is_small = tile.split_k == 1 and (tile.rows, tile.columns, tile.part_rows, tile.part_columns) in SMALL_SHAPES
    penalty = costs.small_penalty if is_small else 1
    return penalty * per_core * (steps * max(work, wait) + costs.store * area + ends / resident)


def _unit_cycles(tile: Tile, problem: Problem, target: Target) -> float:
    """The work of a step is mostly that of fetching its rows and columns."""
    costs, area = target.unit_of(tile).costs, tile.rows * tile.columns
    groups = count_tiles(tile, problem) * tile.split_k
    per_core = math.ceil(groups / target.cores)
    local_bytes = max(target.local_bytes + costs.hidden_local_bytes, costs.least_local_bytes)
    by_memory = local_bytes // (target.staged_bytes(tile) + costs.reserved_local_bytes)
    by_registers = target.gpu_costs.registers // (area + costs.spare_registers * target.work_items(tile))
    resident = min(per_core, max(min(by_memory, by_registers), 1))

    work = max(costs.row_fetch * tile.rows + costs.column_fetch * tile.columns, area / costs.results_per_cycle)
    stalls = (costs.shallow_stall if tile.stages < 4 else 0) + (1 if problem.transposed else 0)
    latency = costs.load_latency / (tile.stages - 1) + costs.barrier + work * stalls
    wait = latency / resident + work * (costs.exposed_work_of_two_stages if tile.stages == 2 else costs.exposed_work)

    ends, exchange = costs.start_latency + costs.store_latency * area, 0.0
    if tile.split_k > 1:
        ends += costs.split_latency + costs.split_result_latency * area * tile.split_k
        exchange = costs.split_traffic * area * groups / target.cores
    steps = _steps_of_group(tile, problem)
    return per_core * (steps * max(work, wait) + costs.store * area + ends / resident) + exchange


def _steps_of_group(tile: Tile, problem: Problem) -> int:
    return math.ceil(math.ceil(problem.terms / tile.depth) / tile.split_k)
