"""The first use of a GPU for which we have no costs: check its claims and time its products, for the cache to keep."""

import json
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple, Self, TypeAlias, TypeVar
from weakref import WeakKeyDictionary

from onnxcl.child import Child, Crashed, Hung
from onnxcl.codegen.cost_model import work_of_group
from onnxcl.codegen.portable_tiles import portable_tiles
from onnxcl.engine import trials
from onnxcl.engine.source import compiler_digest
from onnxcl.errors import DeviceError
from onnxcl.graph.tiles import Precision, Tile
from onnxcl.plan.costs import TileCosts
from onnxcl.plan.features import Features
from onnxcl.plan.target import Options, Target
from onnxcl.runtime.opencl.context import Context
from onnxcl.storage import cache

T = TypeVar("T")
Candidate: TypeAlias = tuple[Precision, Tile]

_SECONDS = 14  # in all
_LAST_START = 12  # of a trial
_HOPELESS = 3  # times slower than the best, for the first tile of a family
_MEGAHERTZ = (300, 3000)  # some drivers report a clock of 1
_PRECISIONS: tuple[Precision, ...] = ("fp32", "fp16", "bf16")


class Calibration(NamedTuple):
    has_sub_groups: bool = False
    has_half: bool = False
    costs: dict[str, float] | None = None  # fields of `GpuCosts`
    tiles: tuple[TileCosts, ...] = ()


_known = WeakKeyDictionary[Context, dict[bool, Calibration]]()
_lock = threading.Lock()


def calibrated(context: Context, target: Target, *, afresh: bool = False) -> Target:
    """With the features that have passed their checks, and the costs that were measured."""
    portable = target.options.portable
    with _lock:
        known = _known.setdefault(context, {})
        if afresh or portable not in known:
            key = f"{compiler_digest()} {context.driver} {target.cores} {portable}"
            known[portable] = (None if afresh else _load(key)) or _calibrate(context, portable, key, afresh)
        found = known[portable]
    claims = context.traits_for(target.options).claims
    instruction = claims.instruction
    has_instruction = instruction is not None and any(x.tile.unit == instruction.name for x in found.tiles)
    features = Features(
        claims.sub_groups if found.has_sub_groups else None, found.has_half, instruction if has_instruction else None
    )
    costs: dict[str, Any] = found.costs or {}
    return replace(target, features=features, gpu_costs=target.gpu_costs._replace(measured=found.tiles, **costs))


def _load(key: str) -> Calibration | None:
    if (text := cache.load("calibrations", key)) is None:
        return None
    *fields, tiles = json.loads(text)
    costs = tuple(TileCosts(operands, Tile(*tile), *times) for operands, tile, *times in tiles)
    return Calibration(*fields)._replace(tiles=costs)


def _calibrate(context: Context, portable: bool, key: str, afresh: bool) -> Calibration:
    """Where nothing could be kept, or no process started, a device gets the assumed costs and none of its claims."""
    cache.store("calibrations", "can it be written?", b"yes")
    if cache.load("calibrations", "can it be written?") is None:
        return Calibration()
    try:
        with _Bench(context, portable) as bench:
            found = bench.calibrate()
    except OSError:
        return Calibration()
    # Processes that start together must agree, since tiles decide how sums are rounded.
    if not afresh and (earlier := _load(key)) is not None:
        return earlier
    cache.store("calibrations", key, json.dumps(found).encode())
    return found


class _Bench:
    def __init__(self, context: Context, portable: bool) -> None:
        options = Options(backend="gpu", portable=portable)
        self._name, self._claims = (context.device.platform, context.device.name), context.traits_for(options).claims
        self._target = context.target(options)
        self._hertz = 1e6 * min(max(context.handle.max_clock_frequency, _MEGAHERTZ[0]), _MEGAHERTZ[1])
        self._start, self._child = time.monotonic(), Child()
        self._timings: dict[Candidate, trials.Timing | str] = {}

    def __enter__(self) -> Self:
        _say(f"onnxcl is measuring {self._name[1]}, once, for up to 15 s ")
        return self

    def __exit__(self, *exception: object) -> None:
        self._child.end()
        _say("\n")

    def calibrate(self) -> Calibration:
        sub_groups, has_half, instruction = self._claims
        pace = self._ask(trials.time_copies, Features())
        has_half = has_half and bool(self._ask(trials.converts_halves, Features(has_half=True)))
        if sub_groups is not None and not self._ask(trials.reduces_in_sub_groups, Features(sub_groups)):
            sub_groups = None
        features = Features(sub_groups, has_half, instruction)
        for candidate in self._candidates(replace(self._target, features=features)):
            if time.monotonic() - self._start > _LAST_START:
                break
            self._timings[candidate] = self._ask(trials.try_tile, features, *candidate) or "lost"

        timed = {candidate: x for candidate, x in self._timings.items() if isinstance(x, trials.Timing)}
        in_floats = [x for (operands, _), x in self._timings.items() if operands == "fp32"]
        if "wrong" in in_floats and not any(isinstance(x, trials.Timing) for x in in_floats):
            raise DeviceError(
                f"{self._name[1]} gets matrix products wrong. Update its driver, and run: onnxcl devices --test"
            )
        if not timed:  # every tile that the features allow would be used, and none of those has been checked
            sub_groups, has_half = None, False
        # A CPU has a stack, and a driver that counts private memory for every kernel does not mean spills.
        in_registers = {candidate: x for candidate, x in timed.items() if not x.private_bytes}
        if any(operands == "fp32" for operands, _ in in_registers) and not self._target.is_processor:
            timed = in_registers
        tiles = tuple(self._fit(*candidate, x) for candidate, x in timed.items())
        costs = {}
        if pace is not None:
            costs["launch"] = pace.launch * self._hertz
            costs["bytes_per_cycle"] = pace.bytes_per_second / self._hertz / self._target.cores
        if rates := [_rate(tile, x) for (operands, tile), x in timed.items() if operands == "fp32"]:
            costs["operations_per_second"] = max(rates)
        return Calibration(sub_groups is not None, has_half, costs, tiles)

    def _candidates(self, target: Target) -> Iterator[Candidate]:
        """The first of each family. Then the others, those of the faster families sooner."""
        families: dict[tuple[Precision, str], list[Candidate]] = {}
        for operands in _PRECISIONS:
            for tile in portable_tiles(operands, target):
                families.setdefault((operands, tile.unit), []).append((operands, tile))
        yield from (members[0] for members in families.values())
        firsts = {family: (members[0][1], self._timings[members[0]]) for family, members in families.items()}
        rates = {family: _rate(tile, x) for family, (tile, x) in firsts.items() if isinstance(x, trials.Timing)}
        waiting: list[tuple[float, Candidate]] = []
        for family, members in families.items():
            rivals = [rate for (operands, _), rate in rates.items() if operands in ("fp32", family[0])]
            slowness = max(rivals) / rates[family] if family in rates else _HOPELESS
            if slowness < _HOPELESS or (family not in rates and firsts[family][1] == "refused"):
                waiting += [(place * slowness**2, member) for place, member in enumerate(members[1:], 1)]
        yield from (candidate for _, candidate in sorted(waiting))

    def _ask(self, trial: Callable[..., T], features: Features, *arguments: Any) -> T | None:
        """None if it crashes, or takes too long."""
        left = _SECONDS - (time.monotonic() - self._start)
        if left <= 0:
            return None
        if not self._child.is_alive:
            self._child = Child()
        _say(".")
        with suppress(Crashed, Hung):
            return self._child.call(
                trial, self._name, replace(self._target, features=features), *arguments, timeout=left
            )
        return None

    def _fit(self, operands: Precision, tile: Tile, timing: trials.Timing) -> TileCosts:
        few, many = (taps * trials.RUN / tile.depth for taps in trials.TAPS)

        def line(short: float, long: float) -> tuple[float, float]:
            """Cycles for each step, and for the rest."""
            step = min(max(long - short, long / 2) / (many - few), long / many)
            return step * self._hertz, max(short - few * step, 0) * self._hertz

        work = [work_of_group(*pair, timing.groups) for pair in zip(timing.busy, timing.alone, strict=True)]
        return TileCosts(operands, tile, *line(*work), *line(*timing.alone))


def _rate(tile: Tile, timing: trials.Timing) -> float:
    """Operations a second, of one core."""
    return 2 * timing.groups * tile.rows * tile.columns * trials.RUN * trials.TAPS[-1] / timing.busy[-1]


def _say(text: str) -> None:
    print(text, end="", file=sys.stderr, flush=True)
