"""What a device can do, and how the compiler is asked to use it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, Self, TypeAlias, cast, get_args

from onnxcl.errors import InputError
from onnxcl.graph.tiles import FMA, PLAIN_UNITS, Precision, Problem, Tile
from onnxcl.plan.costs import CpuCosts, GpuCosts, RelayedCosts, TileShape, UnitCosts
from onnxcl.plan.features import DotInstruction, Features

Backend: TypeAlias = Literal["cpu", "gpu"]  # a family of kernel templates. Any device can run either


@dataclass(frozen=True)
class Options:
    """The precision, and a switch for each optimisation. No switch changes a result by more than rounding."""

    precision: Precision = "fp32"
    sink_permutes: bool = True
    fold_scales: bool = True
    fuse: bool = True
    winograd: bool = True
    reuse_memory: bool = True
    tuned: bool = True
    relays: bool | None = None  # whether short kernels share a launch on a GPU; None where that is known to be safe
    bundles: bool | None = None  # whether independent kernels do; None for those where that is known to be safe
    backend: Backend | None = None  # None picks the device's own
    portable: bool = False  # whether to treat the device as a GPU of which nothing is known but its driver's answers
    # The names of the units to use, with "half" for arithmetic on halves. None leaves that to probes and calibration.
    units: frozenset[str] | None = None


def check_precision(precision: str) -> Precision:
    if precision not in get_args(Precision):
        raise InputError(f'precision must be "fp32", "tf32", "fp16" or "bf16", not {precision!r}.')
    return cast(Precision, precision)


class MatrixUnit(NamedTuple):
    """A maker's hardware for products of small matrices, with templates and a layout of operands of its own."""

    name: str  # in tiles, and so in tuning results
    folder: str  # in kernels/, with the templates that use it
    width: int  # work-items that compute a part of a tile together
    row_bytes: int  # of each row and column that a step stages in local memory
    shapes: tuple[TileShape, ...]
    transposed_shapes: tuple[TileShape, ...]  # none if its operands must lie along the sum
    costs: UnitCosts
    relayed_costs: RelayedCosts | None = None
    alignment: int = 0  # spare bytes of local memory, for aligning its operands
    local_bytes: int = 0  # that a device which has it allows, if that is more than its driver says
    is_emulated: bool = False  # in plain C with the same data layout, which lets any device check that layout


@dataclass(frozen=True)
class Target:
    backend: Backend
    cores: int
    lanes: int  # floats in a vector
    registers: int  # vector registers of a CPU core
    group_size: int  # the most work-items in a work-group
    local_bytes: int
    cpu_costs: CpuCosts
    gpu_costs: GpuCosts
    most_tensors: int = 64  # that the arguments of a kernel have room for
    is_processor: bool = False  # whether kernels run as a CPU's own code, on its threads, whatever their backend
    rounds_correctly: bool = True  # whether the driver promises that of float32 quotients and roots
    divides_exactly: bool = False  # whether they are a processor's own instructions, whatever the driver promises
    has_fma: bool = True  # in hardware
    has_quick_denormals: bool = False  # whether it multiplies denormal floats exactly, and at full speed
    lacking: frozenset[str] = frozenset()  # optional C types that the device does not have
    counters: str = "gpu"  # the folder in kernels/ whose counters.cl lets work-groups wait for each other
    suits_relays: bool = False  # whether those counters order memory, which OpenCL 1.2 does not promise
    allows_barriers_in_branches: bool = False  # OpenCL does, but not every compiler gets them right
    has_lean_library: bool = True  # whether a GPU computes functions such as erf in registers alone
    obeys_unroll: bool = True  # whether its compiler unrolls loops as far as it is told to
    spills_in_functions: bool = False  # whether that keeps a function's arrays in memory, even where it is inlined
    sinks_products: bool = False  # whether that moves them behind a condition that follows, so that they spill
    units: tuple[MatrixUnit, ...] = ()  # the best last
    features: Features = field(default_factory=Features)
    splits_launches: bool = False  # whether a long launch is cut up, since the device may drive a display
    tuned: Mapping[Problem, Tile] = field(default_factory=dict)  # what was measured to be fastest on this device
    grouped_fraction: float = 1  # one product's part of the work of those that will run as one launch
    keeps_cache: bool = False  # whether the graph is a decoder's, whose two plans share weights and serve all lengths
    dot: DotInstruction | None = None  # for products of integers, once a graph has needed it to be checked
    options: Options = field(default_factory=Options)

    def with_options(self, options: Options) -> Self:
        backend = options.backend or ("gpu" if options.portable else self.backend)
        return replace(self, options=options, backend=backend, lanes=self.lanes if backend == "cpu" else 4)

    def with_units(self, units: tuple[MatrixUnit, ...]) -> Self:
        return replace(self, units=units, local_bytes=max([self.local_bytes, *(unit.local_bytes for unit in units)]))

    @property
    def has_native_units(self) -> bool:
        return any(not unit.is_emulated for unit in self.units)

    @property
    def has_relays(self) -> bool:
        wanted = self.suits_relays and self.options.fuse if self.options.relays is None else self.options.relays
        return wanted and self.backend == "gpu"

    @property
    def has_bundles(self) -> bool:
        wanted = self.options.fuse if self.options.bundles is None else self.options.bundles
        return wanted and self.backend == "gpu"

    @property
    def bundles_barriers(self) -> bool:
        is_safe = self.allows_barriers_in_branches or self.has_native_units
        return self.has_bundles and bool(self.options.bundles or is_safe)

    def unit_of(self, tile: Tile) -> MatrixUnit:
        return next(unit for unit in self.units if unit.name == tile.unit)

    def is_on_unit(self, tile: Tile) -> bool:
        return any(unit.name == tile.unit for unit in self.units)

    def fits(self, tile: Tile) -> bool:
        return self.work_items(tile) <= self.group_size and self.staged_bytes(tile) <= self.local_bytes

    def work_items(self, tile: Tile) -> int:
        """The size of the GPU work-group that computes a tile."""
        parts = tile.rows // tile.part_rows * (tile.columns // tile.part_columns)
        if tile.unit in PLAIN_UNITS:
            return parts * tile.split_k
        if self.is_on_unit(tile):
            return parts * self.unit_of(tile).width
        assert self.features.instruction is not None
        return parts * self.features.instruction.width

    def staged_bytes(self, tile: Tile) -> int:
        """The local memory of that work-group."""
        if tile.unit == FMA:
            staged = tile.stages * tile.depth * (tile.rows + 4 + tile.columns + 4)  # a spare vector in each line
            partial_sums = tile.split_k * tile.rows * tile.columns if tile.split_k > 1 else 0
            return 4 * max(staged, partial_sums)
        if tile.unit in PLAIN_UNITS:
            return 0
        if self.is_on_unit(tile):
            unit = self.unit_of(tile)
            return tile.stages * (tile.rows + tile.columns) * unit.row_bytes + unit.alignment
        assert self.features.instruction is not None
        staged = tile.stages * (tile.rows + tile.columns) * (tile.depth + 8)
        leaving = tile.rows // tile.part_rows * self.features.instruction.rows * tile.columns
        return max(2 * staged, 4 * leaving)
