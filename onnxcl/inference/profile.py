"""The time that each kernel takes on the device, by ONNX node."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from onnxcl.engine.planner import Call
from onnxcl.graph.dims import evaluate
from onnxcl.graph.tiles import Precision
from onnxcl.inference.explain import shown
from onnxcl.inference.peaks import bytes_per_second, flops_per_second
from onnxcl.runtime.opencl.context import Context


@dataclass(frozen=True)
class KernelTime:
    kernel: str
    nodes: tuple[str, ...]
    seconds: float
    flops: int
    bytes: int  # each tensor that it touches, counted once
    arithmetic: Precision


@dataclass(frozen=True)
class Profile:
    device: str
    kernels: tuple[KernelTime, ...]
    copy_rate: float  # the device's measured limits: bytes a second, and FLOP/s in each arithmetic
    product_rates: dict[Precision, float]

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
        lines = [f"{'#':>4} {'µs':>10} {'GFLOP/s':>9} {'limit':>5} {'GB/s':>8} {'limit':>5}  {'kernel':30}  nodes"]
        for number, k in enumerate(self.kernels):
            flops, moved = (count / max(k.seconds, 1e-9) for count in (k.flops, k.bytes))
            rates = f"{flops / 1e9:9.1f} {flops / self.product_rates[k.arithmetic]:5.0%} "
            rates += f"{moved / 1e9:8.1f} {moved / self.copy_rate:5.0%}"
            nodes = shown(k.nodes[-1] if k.nodes else "") + (
                f" and {len(k.nodes) - 1} more" if len(k.nodes) > 1 else ""
            )
            lines.append(f"{number:4} {k.seconds * 1e6:10.1f} {rates}  {k.kernel:30}  {nodes}")
        limits = [f"{rate / 1e9:,.0f} GFLOP/s in a large {kind} product" for kind, rate in self.product_rates.items()]
        lines += ["", f"{self.seconds * 1e3:.3f} ms in {len(self.kernels)} kernels on {self.device}"]
        return "\n".join([*lines, f"Its limits: {'; '.join([*limits, f'{self.copy_rate / 1e9:,.0f} GB/s in a copy'])}"])


def profile(context: Context, calls: Sequence[Call]) -> Profile:
    kernels = tuple(
        KernelTime(
            launch.kernel,
            tuple(map(call.variant.model.name, launch.origin)),
            seconds,
            evaluate(launch.flops, call.sizes),
            evaluate(launch.traffic, call.sizes),
            launch.arithmetic,
        )
        for call in calls
        for launch, seconds in zip(call.variant.executable.plan.launches, call.seconds, strict=True)
    )
    rates = {kind: flops_per_second(context, kind) for kind in sorted({x.arithmetic for x in kernels})}
    return Profile(context.device.name, kernels, bytes_per_second(context), rates)
