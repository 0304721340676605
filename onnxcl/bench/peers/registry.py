"""The peers by name. Each is imported only when it enters."""

import importlib
import importlib.util
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from onnxcl.bench.catalogue import Job, job_of
from onnxcl.bench.contestant import PRECISIONS, Conditions, Contestant, Entrant, Unavailable
from onnxcl.bench.operators import OPERATOR_CASES
from onnxcl.bench.workload import Workload
from onnxcl.runtime.opencl.device import Device


@dataclass(frozen=True)
class Peer:
    library: str
    adapters: Mapping[Job, str]  # the "module.function" of this package that makes the contestants
    precisions: Sequence[str] = ("fp32", "tf32", "fp16")

    def __call__(self, workload: Workload, conditions: Conditions) -> list[Contestant]:
        if conditions.precision not in self.precisions:
            raise Unavailable(f"it is not measured in {conditions.precision}")
        if importlib.util.find_spec(self.library) is None:
            raise Unavailable(f"it is not installed (pip install {self.library})")
        module, function = self.adapters[workload.job].rsplit(".", 1)
        enter: Entrant = getattr(importlib.import_module(f"onnxcl.bench.peers.{module}"), function)
        return list(enter(workload, conditions))


PEERS = {
    "onnxruntime": Peer("onnxruntime", {"inference": "onnxruntime.enter", "text": "onnxruntime_text.enter"}),
    "pytorch": Peer(
        "torch",
        {
            "inference": "torch.peer.enter",
            "training": "torch.training.enter",
            "bandwidth": "torch.bandwidth.enter",
            "text": "torch.text.enter",
        },
        PRECISIONS,
    ),
    "pytorch-eager": Peer("torch", {"training": "torch.training.enter_eager"}, PRECISIONS),
    "pytorch-compile": Peer("torch", {"inference": "torch.compiled.enter"}, PRECISIONS),
    "openvino": Peer("openvino", {"inference": "openvino.enter"}),
    "webgpu": Peer("onnxruntime_ep_webgpu", {"inference": "webgpu.enter"}),
    "jax": Peer("jax", {"inference": "jax.enter"}),
    "tinygrad": Peer("tinygrad", {"inference": "tinygrad.enter"}),
    "tensorflow": Peer(
        "tensorflow",
        {"training": "tensorflow.enter_training", "bandwidth": "tensorflow.enter_operator"},
        ("fp32", "tf32"),
    ),
}


def choose_peers(asked: Sequence[str] | None, device: Device, source: str) -> dict[str, Peer]:
    """Those that were asked for and do this case's job, or else the strongest on this kind of device."""
    job, is_for_cpu = job_of(source), device.kind == "cpu" or source in OPERATOR_CASES  # PyTorch lacks most of those
    strongest = ("onnxruntime", "tensorflow") if is_for_cpu else ("pytorch-eager", "pytorch")
    if is_for_cpu and job == "training":
        strongest = ("tensorflow", "pytorch")
    able = {name: peer for name, peer in PEERS.items() if job in peer.adapters}
    chosen = {name: able[name] for name in asked or () if name in able}
    return chosen or {name: able[name] for name in strongest if name in able}
