"""What a runtime must offer to be measured."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from onnxcl.bench.workload import Workload
from onnxcl.runtime.opencl.device import Device

PRECISIONS = ("fp32", "tf32", "fp16", "bf16")
OURS = "onnxcl"
OURS_FROM_HOST = "onnxcl.run"  # beside a GPU's time: the same with the transfers, from NumPy to NumPy
OURS_WITHOUT = "onnxcl.off"  # the same with some optimisations switched off
COPY = "copy"  # the yardstick of bandwidth
PEAK_BYTES = "peak_bytes"  # among the counts: the most device memory that a training step holds
_QUEUED = 20


class Unavailable(Exception):
    """A peer cannot take part, for a reason that is nobody's bug. The message says which."""


@dataclass(frozen=True)
class Conditions:
    device: Device
    precision: str
    threads: int | None  # None for every core of the device
    off: tuple[str, ...] | None = None  # the optimisations that we do without; None unless two plans are compared

    @property
    def repeats(self) -> int:
        """How often a training step or an operator runs between two waits. In real use, a GPU's queue stays full."""
        return 1 if self.device.kind == "cpu" else _QUEUED


@dataclass(frozen=True)
class Contestant:
    name: str
    device: str  # as the runtime itself reports it
    setup: str  # how it runs, in a few words
    call: Callable[[], object]  # what is timed: it returns only once the result is complete
    outputs: Callable[[], Sequence[Any]] | None  # the same call, with its results in NumPy; None for a yardstick
    counts: Mapping[str, int] = field(default_factory=dict)
    repeats: int = 1  # how often `call` does the work
    plan: str = ""  # a digest of our kernels and memory, which shows whether a switch changed anything
    prepare: Callable[[], object] = lambda: None  # what must come before each call, and is not timed


Entrant = Callable[[Workload, Conditions], Sequence[Contestant]]
