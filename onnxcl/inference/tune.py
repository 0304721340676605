"""Searching for the fastest tile of each product in a model, by running the whole model with one tile after another."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from onnxcl.codegen.tile_rules import rank_tiles
from onnxcl.errors import DeviceError
from onnxcl.inference.comparison import compare
from onnxcl.inference.runner import Runner, on_host
from onnxcl.inference.tolerance import Tolerance, choose_tolerance
from onnxcl.operators.model import Model
from onnxcl.plan.target import Target
from onnxcl.plan.tiles import Problem, Tile
from onnxcl.runtime.device import Link
from onnxcl.runtime.probe import with_tensor_cores
from onnxcl.runtime.tuning import store_tiles

_REPEATS = 9
_MARGIN = 0.98  # a tile must beat the rule's choice by more than the noise


class Trial(NamedTuple):
    outputs: dict[str, Any]
    seconds: dict[Problem, tuple[Tile, float]]  # summed over the launches that share a problem


@dataclass(frozen=True)
class Tuning:
    rounds: int
    rejected: int  # rounds whose outputs were wrong, or whose kernels the driver refused
    before: float  # seconds in the model's products, with the rule's tiles
    after: float
    path: Path


def tune(
    model: Model,
    feed: Mapping[str, Any],
    device: Link,
    target: Target,
    budget: float,
    progress: Callable[[float], None] = lambda fraction: None,
) -> Tuning:
    """Round n gives every product the rule's n-th choice, until there are no more or `budget` seconds have passed."""
    start = time.monotonic()
    first = try_tiles(model, feed, device, target, {})
    equipped = with_tensor_cores(device, target)
    ranked = {p: rank_tiles(p, target if p.operands == "fp32" else equipped) for p in first.seconds}
    best, rounds, rejected = dict(first.seconds), 1, 0
    tolerance = choose_tolerance(model.proto, target.options.precision)
    total = max(map(len, ranked.values()), default=1)
    while rounds < total and time.monotonic() - start < budget:
        progress(max(rounds / total, (time.monotonic() - start) / budget))
        tiles = {problem: tiles[min(rounds, len(tiles) - 1)] for problem, tiles in ranked.items()}
        rounds += 1
        try:
            trial = try_tiles(model, feed, device, target, tiles)
        except DeviceError:
            trial = None
        if trial is None or not _agree(trial.outputs, first.outputs, tolerance):
            rejected += 1
            continue
        for problem, (tile, seconds) in trial.seconds.items():
            if seconds < min(best[problem][1], first.seconds[problem][1] * _MARGIN):
                best[problem] = tile, seconds
    before, after = (sum(seconds for _, seconds in times.values()) for times in (first.seconds, best))
    path = store_tiles(device.device, {problem: tile for problem, (tile, _) in best.items()})
    return Tuning(rounds, rejected, before, after, path)


def try_tiles(
    model: Model, feed: Mapping[str, Any], device: Link, target: Target, tiles: Mapping[Problem, Tile]
) -> Trial:
    runner = Runner(model, device, replace(target, tuned=tiles), None, lambda reasons: None)
    outputs, calls = runner.run(feed, to_host=True, repeats=_REPEATS)
    totals: dict[Problem, tuple[Tile, float]] = {}
    for call in calls:
        for launch, seconds in zip(call.variant.executable.plan.launches, call.seconds, strict=True):
            if launch.tiling is not None:
                problem, tile = launch.tiling
                totals[problem] = tile, seconds + (totals[problem][1] if problem in totals else 0)
    return Trial({name: on_host(x) for name, x in outputs.items()}, totals)


def _agree(outputs: Mapping[str, Any], expected: Mapping[str, Any], tolerance: Tolerance) -> bool:
    return not any(compare(outputs[name], expected[name], tolerance).problem for name in expected)
