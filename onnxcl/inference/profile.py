"""The time that each kernel takes on the device, by ONNX node."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from onnxcl.graph.dims import evaluate
from onnxcl.inference.explain import shown
from onnxcl.inference.runner import Call


@dataclass(frozen=True)
class KernelTime:
    kernel: str
    nodes: tuple[str, ...]
    seconds: float
    flops: int
    bytes: int  # each tensor that it touches, counted once


@dataclass(frozen=True)
class Profile:
    device: str
    kernels: tuple[KernelTime, ...]

    @property
    def seconds(self) -> float:
        return sum(kernel.seconds for kernel in self.kernels)

    def chrome_trace(self) -> dict[str, Any]:
        """For chrome://tracing or Perfetto, with the kernels laid end to end."""
        events, start = [], 0.0
        for k in self.kernels:
            details = {"nodes": list(k.nodes), "flops": k.flops, "bytes": k.bytes}
            events.append(
                {"name": k.kernel, "ph": "X", "pid": 0, "tid": 0, "ts": start, "dur": k.seconds * 1e6, "args": details}
            )
            start += k.seconds * 1e6
        return {"traceEvents": events}

    def __str__(self) -> str:
        lines = [f"{'#':>4} {'µs':>10} {'GFLOP/s':>9} {'GB/s':>8}  {'kernel':29}  nodes"]
        for number, k in enumerate(self.kernels):
            rates = f"{k.flops / max(k.seconds, 1e-9) / 1e9:9.1f} {k.bytes / max(k.seconds, 1e-9) / 1e9:8.1f}"
            nodes = shown(k.nodes[-1] if k.nodes else "") + f" and {len(k.nodes) - 1} more" * (len(k.nodes) > 1)
            lines.append(f"{number:4} {k.seconds * 1e6:10.1f} {rates}  {k.kernel:29}  {nodes}")
        return "\n".join([*lines, "", f"{self.seconds * 1e3:.3f} ms in {len(self.kernels)} kernels on {self.device}"])


def profile(device: str, calls: Sequence[Call]) -> Profile:
    kernels = (
        KernelTime(
            launch.kernel,
            tuple(map(call.variant.model.name, launch.origin)),
            seconds,
            evaluate(launch.flops, call.sizes),
            evaluate(launch.traffic, call.sizes),
        )
        for call in calls
        for launch, seconds in zip(call.variant.executable.plan.launches, call.seconds, strict=True)
    )
    return Profile(device, tuple(kernels))
