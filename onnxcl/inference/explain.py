"""What runs where: each ONNX node's kernels, or why it fell back; memory; FLOPs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from onnxcl.graph.dims import evaluate
from onnxcl.inference.runner import Call
from onnxcl.operators.model import Model


@dataclass(frozen=True)
class NodeReport:
    name: str
    op_type: str
    launches: tuple[int, ...]  # none for a node that was folded away, or that fell back
    fallback: str | None  # why it runs on the CPU


@dataclass(frozen=True)
class LaunchReport:
    kernel: str
    flops: int


@dataclass(frozen=True)
class Explanation:
    device: str
    nodes: tuple[NodeReport, ...]
    launches: tuple[LaunchReport, ...]
    arena_bytes: int
    weight_bytes: int

    @property
    def flops(self) -> int:
        return sum(launch.flops for launch in self.launches)

    def __str__(self) -> str:
        rows = [
            ("node", "operator", "runs in"),
            *((shown(n.name), shown(n.op_type), self._where(n)) for n in self.nodes),
        ]
        widths = [max(len(row[column]) for row in rows) for column in (0, 1)]
        fallen = sum(node.fallback is not None for node in self.nodes)
        return "\n".join(
            [
                *(f"{name:{widths[0]}}  {op_type:{widths[1]}}  {where}" for name, op_type, where in rows),
                "",
                f"{len(self.nodes)} nodes in {len(self.launches)} launches on {self.device}; "
                f"{fallen} on the CPU fallback",
                f"arena {self.arena_bytes / 1e6:.2f} MB, weights {self.weight_bytes / 1e6:.2f} MB, "
                f"{self.flops / 1e9:.3f} GFLOP",
            ]
        )

    def _where(self, node: NodeReport) -> str:
        if node.fallback is not None:
            return f"CPU fallback: {node.fallback}"
        return ", ".join(f"#{n} {self.launches[n].kernel}" for n in node.launches) or "folded away"


def explain(model: Model, device: str, calls: Sequence[Call]) -> Explanation:
    launches: list[LaunchReport] = []
    homes: dict[int, list[int]] = {}
    reasons: dict[int, str] = {}
    for variant, sizes, *_ in calls:
        reasons |= variant.fallback
        for launch in variant.executable.plan.launches:
            for number in launch.origin:
                homes.setdefault(number, []).append(len(launches))
            launches.append(LaunchReport(launch.kernel, evaluate(launch.flops, sizes)))
    nodes = (
        NodeReport(model.name(number), node.op_type, tuple(homes.get(number, ())), reasons.get(number))
        for number, node in enumerate(model.nodes)
    )
    executables = [call.variant.executable for call in calls]
    weights = {id(data): data.nbytes for executable in executables for data in executable.plan.weights}
    arena_bytes = sum(executable.arena_bytes for executable in executables)
    return Explanation(device, tuple(nodes), tuple(launches), arena_bytes, sum(weights.values()))


def shown(name: str) -> str:
    """Short enough for a column, and without control characters."""
    name = repr(name)[1:-1]
    return name if len(name) <= 56 else "…" + name[-55:]
