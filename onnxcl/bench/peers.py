"""The runtimes that onnxcl is measured against. Each is imported only when it enters."""

from __future__ import annotations

import importlib
import importlib.util
from dataclasses import dataclass

from onnxcl.bench.contestant import Conditions, Contestant, Entrant, Unavailable
from onnxcl.bench.workload import Workload
from onnxcl.runtime.device import Device


@dataclass(frozen=True)
class Peer:
    library: str
    adapter: str  # the module of this package whose `enter` makes the contestants

    def __call__(self, workload: Workload, conditions: Conditions) -> list[Contestant]:
        if importlib.util.find_spec(self.library) is None:
            raise Unavailable(f"it is not installed (pip install {self.library})")
        enter: Entrant = importlib.import_module(f"onnxcl.bench.{self.adapter}").enter
        return list(enter(workload, conditions))


PEERS = {"onnxruntime": Peer("onnxruntime", "onnxruntime_peer"), "pytorch": Peer("torch", "torch_peer")}


def default_peers(device: Device) -> tuple[str, ...]:
    return ("onnxruntime",) if device.kind == "cpu" else ("pytorch",)
