"""What runs where: each ONNX node's kernels, or why it fell back; memory; FLOPs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from onnxcl.engine.planner import Call, Variant
from onnxcl.graph.dims import evaluate
from onnxcl.importer.model import Model


@dataclass(frozen=True)
class NodeReport:
    name: str
    op_type: str
    launches: tuple[int, ...]  # none for a node that was folded away, or that fell back
    fallback: str | None  # why it, or a node inside it, runs on the CPU
    is_driven: bool = False  # by the host, between stages, with its data on the device
    body: tuple[NodeReport, ...] = ()  # the nodes of the subgraphs that the host drove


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
        nested = list(_nested(self.nodes))
        rows = [
            ("node", "operator", "runs in"),
            *(("  " * depth + shown(n.name), shown(n.op_type), self._where(n)) for depth, n in nested),
        ]
        widths = [max(len(row[column]) for row in rows) for column in (0, 1)]
        fallen = sum(node.fallback is not None and not node.body for _, node in nested)
        return "\n".join(
            [
                *(f"{name:{widths[0]}}  {op_type:{widths[1]}}  {where}" for name, op_type, where in rows),
                "",
                f"{len(nested)} nodes in {len(self.launches)} launches on {self.device}; {fallen} on the CPU fallback",
                f"arena {self.arena_bytes / 1e6:.2f} MB, weights {self.weight_bytes / 1e6:.2f} MB, "
                f"{self.flops / 1e9:.3f} GFLOP",
            ]
        )

    def _where(self, node: NodeReport) -> str:
        if node.fallback is not None and not node.body:
            return f"CPU fallback: {node.fallback}"
        if node.is_driven:
            return "driven by the host"
        return ", ".join(f"#{n} {self.launches[n].kernel}" for n in node.launches) or "folded away"


def explain(model: Model, device: str, calls: Sequence[Call]) -> Explanation:
    """A stage that ran in many iterations is listed once, with the FLOPs of them all."""
    stages: dict[Variant, list[Call]] = {}
    for call in calls:
        stages.setdefault(call.variant, []).append(call)
    launches: list[LaunchReport] = []
    homes: dict[tuple[Model, int], list[int]] = {}
    for variant, repeats in stages.items():
        for launch in variant.executable.plan.launches:
            for number in launch.origin:
                homes.setdefault((variant.model, number), []).append(len(launches))
            launches.append(LaunchReport(launch.kernel, sum(evaluate(launch.flops, call.sizes) for call in repeats)))
    reasons = {(variant.model, number): why for variant in stages for number, why in variant.fallback.items()}
    driven = {(variant.model, task) for variant in stages for task in variant.tasks if isinstance(task, int)}
    entered = {variant.model for variant in stages}

    def report(model: Model, number: int) -> NodeReport:
        bodies = [body for body in model.bodies.get(number, {}).values() if body in entered]
        inner = tuple(report(body, n) for body in bodies for n in range(len(body.nodes)))
        inherited = (f"{shown(n.name)} inside it: {n.fallback}" for n in inner if n.fallback is not None)
        return NodeReport(
            name=model.name(number),
            op_type=model.nodes[number].op_type,
            launches=tuple(homes.get((model, number), ())),
            fallback=reasons.get((model, number)) or next(inherited, None),
            is_driven=(model, number) in driven,
            body=inner,
        )

    nodes = tuple(report(model, number) for number in range(len(model.nodes)))
    weights = {id(data): data.nbytes for variant in stages for data in variant.executable.plan.weights}
    arena_bytes = sum(variant.executable.arena_bytes for variant in stages)
    return Explanation(device, nodes, tuple(launches), arena_bytes, sum(weights.values()))


def _nested(nodes: Sequence[NodeReport], depth: int = 0) -> Iterator[tuple[int, NodeReport]]:
    for node in nodes:
        yield depth, node
        yield from _nested(node.body, depth + 1)


def shown(name: str) -> str:
    """Short enough for a column, and without control characters."""
    name = repr(name)[1:-1]
    return name if len(name) <= 56 else "…" + name[-55:]
