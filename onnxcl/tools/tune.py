"""Searching for the fastest tile of each product in a model, by running the whole model with one tile after another."""

import operator
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from onnxcl.codegen.cost_model import breaks_relay, is_brief, is_relayed
from onnxcl.codegen.tile_rules import rank_tiles
from onnxcl.engine.engine import Engine
from onnxcl.engine.probe import with_features, with_matrix_units
from onnxcl.engine.runner import Runner
from onnxcl.engine.source import Source
from onnxcl.engine.tuning import load_tiles, store_tiles
from onnxcl.engine.values import on_host
from onnxcl.errors import DeviceError
from onnxcl.graph.tiles import Problem, Tile
from onnxcl.importer.model import Model
from onnxcl.plan.target import Target
from onnxcl.tools.check.comparison import compare
from onnxcl.tools.check.tolerance import Tolerance, choose_tolerance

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


class Search:
    """One product's tiles. The rule's best untried form takes turns with its best untried variant of the leader."""

    def __init__(self, ranked: Sequence[Tile], tile: Tile, seconds: float) -> None:
        self.untried = [other for other in ranked if other != tile]
        self.leader, self.first, self.seconds = tile, seconds, seconds
        self._forms, self._explores = {_form(tile)}, False

    def propose(self) -> Tile:
        new = (tile for tile in self.untried if _form(tile) not in self._forms)
        near = (tile for tile in self.untried if _differences(tile, self.leader) == 1)
        self._explores = not self._explores
        preferred = chain(new, near) if self._explores else chain(near, new)
        tile = next(chain(preferred, self.untried), None)
        if tile is None:
            return self.leader
        self.untried.remove(tile)
        self._forms.add(_form(tile))
        return tile

    def record(self, tile: Tile, seconds: float) -> None:
        if seconds < min(self.seconds, self.first * _MARGIN):
            self.leader, self.seconds = tile, seconds


def _candidates(problem: Problem, usual: Tile, target: Target) -> list[Tile]:
    """Kernels are timed apart, which does not show what it costs to take one out of its relay."""
    if is_relayed(usual, problem, target):
        return []
    is_joined = target.has_relays and is_brief(usual, problem, target) and not breaks_relay(usual, target)
    return [tile for tile in rank_tiles(problem, target) if not (is_joined and breaks_relay(tile, target))]


def _form(tile: Tile) -> tuple[int, ...]:
    return tile.rows, tile.columns, tile.part_rows, tile.part_columns


def _differences(a: Tile, b: Tile) -> int:
    return sum(map(operator.ne, a, b))


def tune(
    model: Model,
    feed: Mapping[str, Any],
    engine: Engine,
    budget: float,
    progress: Callable[[float], None] = lambda fraction: None,
) -> Tuning:
    """Each round gives every product another tile, until there are no more or `budget` seconds have passed."""
    target, device = with_features(engine.context, engine.target, afresh=True), engine.context.device
    start = time.monotonic()
    first = try_tiles(model, feed, engine, {})
    equipped = with_matrix_units(engine.context, target)
    searches = {
        problem: Search(_candidates(problem, tile, target if problem.operands == "fp32" else equipped), tile, seconds)
        for problem, (tile, seconds) in first.seconds.items()
    }
    tolerance, rounds, rejected = choose_tolerance(model.proto, target.options.precision), 1, 0
    total = 1 + max((len(search.untried) for search in searches.values()), default=0)
    # What was found before defends its place, however short the time.
    stored = {
        problem: tile for problem, tile in load_tiles(device, target.options.portable).items() if problem in searches
    }
    while stored or (rounds < total and time.monotonic() - start < budget):
        progress(max(rounds / total, (time.monotonic() - start) / budget))
        rounds += 1
        tiles, stored = stored or {problem: search.propose() for problem, search in searches.items()}, {}
        try:
            trial = try_tiles(model, feed, engine, tiles)
        except DeviceError:
            trial = None
        if trial is None or not _agree(trial.outputs, first.outputs, tolerance):
            rejected += 1
            continue
        for problem in searches.keys() & trial.seconds.keys():
            searches[problem].record(*trial.seconds[problem])
    path = store_tiles(device, {problem: search.leader for problem, search in searches.items()})
    return Tuning(
        rounds, rejected, sum(x.first for x in searches.values()), sum(x.seconds for x in searches.values()), path
    )


def try_tiles(model: Model, feed: Mapping[str, Any], engine: Engine, tiles: Mapping[Problem, Tile]) -> Trial:
    engine = engine.for_target(replace(engine.target, tuned=tiles))
    runner = Runner(Source(model), engine, lambda fallen: None).unjoined()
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
