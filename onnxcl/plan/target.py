"""What a device can do, and how the compiler is asked to use it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, TypeAlias

Skeleton: TypeAlias = Literal["cpu", "gpu"]


@dataclass(frozen=True)
class Options:
    """A switch for each optimisation. None of them changes a result by more than rounding."""

    sink_permutes: bool = True
    fold_scales: bool = True
    fuse: bool = True
    reuse_memory: bool = True
    skeleton: Skeleton | None = None  # the family of kernels; None picks the device's own


@dataclass(frozen=True)
class Target:
    skeleton: Skeleton
    cores: int
    lanes: int  # floats in a vector
    registers: int  # vector registers of a CPU core
    group_size: int  # the most work-items in a work-group
    local_bytes: int
    lacking: frozenset[str] = frozenset()  # optional C types that the device does not have
    options: Options = Options()
