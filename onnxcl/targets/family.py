"""What a file of `targets/` is told of a device, and what it can say of one."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from onnxcl.plan.features import DotInstruction, Features, MatrixInstruction
from onnxcl.plan.target import MatrixUnit, Target


@dataclass(frozen=True)
class Description:
    """What a driver says of a device."""

    name: str
    platform: str
    kind: str  # "cpu", "gpu" or "accelerator"
    extensions: Collection[str]
    compute_units: int
    vector_width: int  # in floats
    group_size: int
    local_bytes: int
    has_long: bool
    rounds_correctly: bool
    query: Callable[[str], Any]  # any other property, by pyopencl's name for it; None if the driver does not know it
    vendor: int = 0  # as PCI numbers them
    version: str = "OpenCL 1.2"


@dataclass(frozen=True)
class Traits:
    kind: str  # as `Device.kind` gives it
    target: Target
    claims: Features = field(default_factory=Features)  # to be checked before they are used
    multipliers: int = 64  # of floats in each of the target's cores, by which devices are ranked
    units: tuple[MatrixUnit, ...] = ()  # to probe in this order, until one fails
    dots: tuple[DotInstruction, ...] = ()  # to try in this order, until one works
    tuned: Path | None = None  # tuning results that come with onnxcl
    alias: str = ""  # a further word by which a user may choose the device
    is_generic_driver: bool = False  # which ranks after a maker's own
    reports_group_limits: bool = True  # whether the driver truly says how large a built kernel's groups may be
    compiler_variables: Mapping[str, str] = field(default_factory=dict)  # of the environment, as a context is opened
    check_before_build: Callable[[], None] | None = None
    # From a program's source and a function that gives its binary, another binary to build in its place, or None.
    patch_binary: Callable[[str, Callable[[], bytes]], bytes | None] | None = None


class Family:
    """Chips or drivers that have something in common. A device may belong to several."""

    units: tuple[MatrixUnit, ...] = ()  # all that it defines, the best last
    instructions: tuple[MatrixInstruction, ...] = ()

    def before_loading(self) -> None:
        """Called once, before the OpenCL library is loaded."""

    def before_listing(self) -> None:
        """Called once, before the drivers are asked for their devices."""

    def includes(self, device: Description) -> bool:
        return False

    def amend(self, traits: Traits, device: Description) -> Traits:
        return traits
