"""The constants of the cost model in `codegen/cost_model.py`. Their values are in `targets/`.

Times are in cycles of one core. A step is one pass of a product's inner loop, and a group is resident on a core from
its start to its end.
"""

from typing import NamedTuple, TypeAlias

from onnxcl.graph.tiles import Precision, Tile

TileShape: TypeAlias = tuple[int, int, int, int]  # rows and columns, of the tile and of its part


class CpuCosts(NamedTuple):
    launch: int
    bytes_per_cycle: int
    weight_bytes_per_cycle: int  # for all cores together, since weights come from the memory that they share
    cache_bytes: int  # what may be expected to stay in a core's second-level cache
    shared_cache_bytes: int  # the largest tensor that gains from the last cache, for each core
    multiplies_per_cycle: int  # of vectors
    multiplies_in_flight: int  # a step with fewer is bound by their latency
    load: float  # as a fraction of a multiply
    tile_overhead: int  # starting and storing a tile takes as long as this many steps
    uneven_penalty: float  # for panels that are not whole cache lines


class FmaCosts(NamedTuple):
    """Of a product by ordinary multiply-adds, on a GPU to which the model has been fitted."""

    small_penalty: float  # for the shapes of small work-groups, to which the constants were not fitted
    spare_registers: int  # of a work-item, besides its sums
    multiplies_per_cycle: float
    local_read: float  # as a multiple of a multiply
    staging: float  # for each element that passes through local memory
    load_latency: float
    latency_per_multiply: float  # of one work-item
    exposed_work: float  # the fraction of a step's work that overlaps no wait
    store: float  # for each result
    start_latency: float
    store_latency: float  # for each result


class TileCosts(NamedTuple):
    """Of one tile on any other GPU: what it adds to the time of a busy core, and how long it takes on an idle one."""

    operands: Precision
    tile: Tile
    step: float
    ends: float  # starting and storing
    step_latency: float
    ends_latency: float


class UnitCosts(NamedTuple):
    """Of a product on a matrix unit."""

    results_per_cycle: float  # in a step
    spare_registers: int  # of a work-item, besides its sums
    hidden_local_bytes: int  # that a core has beyond what one work-group may declare
    least_local_bytes: int  # of a core
    reserved_local_bytes: int  # that the driver adds to each work-group
    row_fetch: float  # in a step
    column_fetch: float
    load_latency: float  # shared among the stages that are in flight
    barrier: float
    shallow_stall: float  # the fraction of a step's work that is added to its wait with fewer than four stages
    exposed_work: float  # the fraction of a step's work that overlaps no wait
    exposed_work_of_two_stages: float
    store: float  # for each result
    start_latency: float
    store_latency: float  # for each result
    split_latency: float  # of adding up a split sum
    split_result_latency: float  # for each result of each part
    split_traffic: float  # for each result of each part


class RelayedCosts(NamedTuple):
    """Of a product on a matrix unit as a step of a relay, where its first weights arrive early."""

    most_results: int  # for each core: the constants were not fitted to more
    brief: int  # a longer product loses more in a relay, by sharing cores, than it gains
    line_fetch: float  # for each row and column in a step
    load_latency: float
    store: float  # for each result
    split_latency: float
    split_result_latency: float
    groups_at_half_speed: float  # on one core, whose bandwidth they share
    crowding_penalty: float  # for more than two groups on a core


class RelayLimits(NamedTuple):
    """Which kernels may share a relay."""

    unit_items: int  # in a work-group, where the products are on a matrix unit
    fma_items: int
    local_bytes: int
    brief_unit: int  # a longer product loses more in a relay, by sharing cores, than it gains
    brief_fma: int
    items_per_core: int
    bytes_per_core: int  # of traffic
    ending: int  # the time that is lost by ending a relay


class GroupedLimits(NamedTuple):
    """The work-groups of grouped products, which are gradients of weights that run as one launch."""

    items: int
    stages: int
    groups_per_core: int  # more would end more evenly, but each stores a tile that has to be added up


class GpuCosts(NamedTuple):
    launch: float
    bytes_per_cycle: float
    registers: int  # of a core
    busy_items: int  # the work-items that keep a core busy
    relays: RelayLimits
    grouped: GroupedLimits
    most_sums: int  # that a work-item can hold without spilling
    local_penalty: float  # how much more local memory is assumed to cost than where it is quick, until that is measured
    operations_per_second: float  # of a core in a large product; a multiply-add is two
    fma: FmaCosts | None = None  # without these, the device is calibrated
    measured: tuple[TileCosts, ...] = ()  # by that
