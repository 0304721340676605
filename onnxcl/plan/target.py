"""What a device can do, and how the compiler is asked to use it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from onnxcl.graph.tiles import Precision, Problem, Tile, Unit

Backend: TypeAlias = Literal["cpu", "gpu"]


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
    backend: Backend | None = None  # the family of kernels; None picks the device's own
    units: frozenset[Unit] | None = None  # the tensor-core instructions to use; None picks those that the device has


@dataclass(frozen=True)
class Target:
    backend: Backend
    cores: int
    lanes: int  # floats in a vector
    registers: int  # vector registers of a CPU core
    group_size: int  # the most work-items in a work-group
    local_bytes: int
    is_processor: bool = False  # whether kernels run as a CPU's own code, on its threads, whatever their backend
    has_ordering: bool = False  # whether its instructions that order memory between work-groups were tested
    rounds_correctly: bool = True  # whether the driver promises that of float32 quotients and roots
    lacking: frozenset[str] = frozenset()  # optional C types that the device does not have
    units: frozenset[Unit] = frozenset()  # tensor-core instructions
    tuned: Mapping[Problem, Tile] = field(default_factory=dict)  # what was measured to be fastest on this device
    share: float = 1  # of the work of a crowd: products that will all run in one launch
    options: Options = field(default_factory=Options)

    @property
    def has_relays(self) -> bool:
        wanted = self.has_ordering and self.options.fuse if self.options.relays is None else self.options.relays
        return wanted and self.backend == "gpu"

    @property
    def has_bundles(self) -> bool:
        return (self.options.fuse if self.options.bundles is None else self.options.bundles) and self.backend == "gpu"

    @property
    def bundles_barriers(self) -> bool:
        """OpenCL allows a barrier in a branch that a whole work-group takes, but PoCL 3.1 can miscompile one."""
        return self.has_bundles and bool(self.options.bundles or self.has_ordering or "mma" in self.units)
