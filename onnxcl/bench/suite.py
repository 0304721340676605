"""A whole run: every model, at every batch size, in every precision."""

from __future__ import annotations

import gc
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from functools import partial

import onnx

from onnxcl.bench import machine, ours
from onnxcl.bench.contest import contest, describe
from onnxcl.bench.contestant import OURS, PRECISIONS, Conditions, Entrant
from onnxcl.bench.onnxruntime_peer import expected_outputs
from onnxcl.bench.peers import PEERS, default_peers
from onnxcl.bench.results import Case, Results
from onnxcl.bench.workload import check_source, load_model, make_workload
from onnxcl.errors import InputError
from onnxcl.inference.tolerance import choose_tolerance
from onnxcl.runtime.device import Device, DeviceChoice, choose_device


@dataclass(frozen=True)
class Settings:
    models: Sequence[str]
    batches: Sequence[int | None] = (None,)
    precisions: Sequence[str] = ("fp32",)
    peers: Sequence[str] | None = None  # None for the strongest on this kind of device
    threads: int | None = None
    seconds: float = 3.0  # of calls, for each case

    def __post_init__(self) -> None:
        for source in self.models:
            check_source(source)
        for kind, given, known in (("precision", self.precisions, PRECISIONS), ("peer", self.peers or (), PEERS)):
            if unknown := [name for name in given if name not in known]:
                raise InputError(f"There is no {kind} {unknown[0]!r}. Choose from: {', '.join(known)}.")
        for kind, counts in (("batch size", self.batches), ("number of threads", [self.threads])):
            if wrong := [count for count in counts if count is not None and count < 1]:
                raise InputError(f"The {kind} must be at least 1, not {wrong[0]}.")
        if not 0 < self.seconds < math.inf:
            raise InputError(f"The time for each case must be a positive number of seconds, not {self.seconds}.")


def run_suite(settings: Settings, device: DeviceChoice = None) -> Iterator[Results]:
    """The results so far, after each case, so that a caller can keep them whatever happens to the next."""
    chosen = choose_device(device)
    if settings.peers is None:
        settings = replace(settings, peers=default_peers(chosen))
    started = datetime.now(UTC).isoformat(timespec="seconds")
    results = Results(started, machine.hardware(chosen), {}, asdict(settings), ())
    for source in settings.models:
        for case in _model_cases(source, settings, chosen):
            results = replace(results, versions=machine.versions(), cases=(*results.cases, case))
            yield results


def _model_cases(source: str, settings: Settings, device: Device) -> Iterator[Case]:
    try:
        model = load_model(source)
    except Exception as error:
        for batch in settings.batches:
            yield from (Case(source, batch, precision, failure=describe(error)) for precision in settings.precisions)
        return
    for batch in settings.batches:
        yield from _batch_cases(source, model, batch, settings, device)


def _batch_cases(
    source: str, model: onnx.ModelProto, batch: int | None, settings: Settings, device: Device
) -> Iterator[Case]:
    try:
        workload = make_workload(source, model, batch)
        expected = expected_outputs(workload, settings.threads or machine.cpu_threads(device))
    except Exception as error:
        yield from (Case(source, batch, precision, failure=describe(error)) for precision in settings.precisions)
        return
    shapes = {name: x.shape for name, x in workload.feed.items()}
    batch = batch or next((shape[0] for shape in shapes.values() if shape), None)
    entrants: dict[str, Entrant] = {OURS: ours.enter, **{name: PEERS[name] for name in settings.peers or ()}}
    for precision in settings.precisions:
        conditions = Conditions(device, precision, settings.threads)
        ready = {name: partial(enter, workload, conditions) for name, enter in entrants.items()}
        entries = contest(ready, expected, choose_tolerance(model, precision).value, settings.seconds)
        gc.collect()  # the next case needs this one's device memory
        yield Case(source, batch, precision, shapes, entries)
