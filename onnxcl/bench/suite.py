"""A whole run: every model, at every batch size, in every precision."""

import gc
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from importlib.util import find_spec
from itertools import product
from typing import Any

import onnx

from onnxcl.bench import machine, ours
from onnxcl.bench.catalogue import check_source, job_of, members
from onnxcl.bench.contest import contest, describe
from onnxcl.bench.contestant import COPY, OURS, OURS_WITHOUT, PRECISIONS, Conditions, Entrant, Unavailable
from onnxcl.bench.peers import onnxruntime, onnxruntime_text, plain_copy
from onnxcl.bench.peers.registry import PEERS, choose_peers
from onnxcl.bench.results import Case, Results, now
from onnxcl.bench.switches import SWITCHES
from onnxcl.bench.workload import Workload, load_model, make_workload, tolerance_for
from onnxcl.errors import InputError
from onnxcl.runtime.opencl.device import Device, DeviceChoice, choose_device


@dataclass(frozen=True)
class Settings:
    models: Sequence[str]
    batches: Sequence[int | None] = (None,)
    precisions: Sequence[str] = ("fp32",)
    peers: Sequence[str] | None = None  # None for the strongest on this kind of device
    threads: int | None = None
    seconds: float = 3.0  # of calls, for each case
    off: Sequence[tuple[str, ...]] = ((),)  # the optimisations that each case does without. With none, it has peers

    def __post_init__(self) -> None:
        for source in self.models:
            check_source(source)
        switches = [name for off in self.off for name in off]
        for kind, given, known in (
            ("precision", self.precisions, PRECISIONS),
            ("peer", self.peers or (), PEERS),
            ("optimisation", switches, SWITCHES),
        ):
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
    chosen_cases = members(settings.models, settings.batches)
    peers = {name: None for source, _ in chosen_cases for name in choose_peers(settings.peers, chosen, source)}
    results = Results(now(), machine.hardware(chosen), {}, asdict(settings) | {"peers": list(peers)}, ())
    for source, batches in chosen_cases:
        narrowed = replace(settings, batches=batches, precisions=precisions_of(source, settings.precisions))
        for case in _model_cases(source, narrowed, chosen):
            results = replace(results, versions=machine.versions(), cases=(*results.cases, case))
            yield results


def precisions_of(source: str, asked: Sequence[str]) -> Sequence[str]:
    """Those asked for, except that the core operators have only fp32."""
    return ["fp32"] if job_of(source) == "bandwidth" else asked


def _model_cases(source: str, settings: Settings, device: Device) -> Iterator[Case]:
    try:
        model = load_model(source)
    except Exception as error:
        for batch in settings.batches:
            yield from _failures(source, batch, settings, error)
        return
    for batch in settings.batches:
        yield from _batch_cases(source, model, batch, settings, device)


def _batch_cases(
    source: str, model: onnx.ModelProto, batch: int | None, settings: Settings, device: Device
) -> Iterator[Case]:
    job, threads = job_of(source), settings.threads or machine.cpu_threads(device)
    has_every_core = device.kind != "cpu" or threads >= machine.cpu_threads(device)
    try:
        if job in ("training", "bandwidth") and not has_every_core:
            raise InputError("A training step and a plain copy use every core. Leave --threads out.")
        workload = make_workload(source, model, batch)
        reference, expected = _expected(workload, device, threads)
    except Exception as error:
        yield from _failures(source, batch, settings, error)
        return
    shapes = {name: x.shape for name, x in workload.feed.items()}
    peers: dict[str, Entrant] = {**choose_peers(settings.peers, device, source)}
    if workload.moved_bytes and has_every_core:
        peers[COPY] = plain_copy.enter
    for precision, off in product(settings.precisions, settings.off):
        conditions = Conditions(device, precision, settings.threads, () if off else None)
        # With and without take turns like any contestants, since a machine drifts by more than many a switch is worth.
        rivals: dict[str, Entrant] = {OURS_WITHOUT: partial(ours.enter_without, off=off)} if off else peers
        ready = {name: partial(enter, workload, conditions) for name, enter in {OURS: ours.enter, **rivals}.items()}
        entries = contest(ready, expected, tolerance_for(workload, precision), settings.seconds, reference)
        gc.collect()  # the next case needs this one's device memory
        yield Case(
            source, workload.batch, precision, shapes, entries, job=job, moved_bytes=workload.moved_bytes, off=off
        )


def _expected(workload: Workload, device: Device, threads: int) -> tuple[str, Sequence[Any] | None]:
    """Whose answer the contestants are held to, and that answer. Without one, it is the first peer's."""
    if workload.text is None:
        return "onnxruntime", onnxruntime.expected_answer(workload, threads) if workload.job == "inference" else None
    if workload.text.sizes and device.kind != "cpu" and find_spec("torch"):  # billions of weights take a CPU minutes
        from onnxcl.bench.peers.torch.text import expected_answer

        with suppress(Unavailable):
            return "pytorch", expected_answer(workload, Conditions(device, "fp32", threads))
    return "onnxruntime", onnxruntime_text.expected_answer(workload, threads)


def _failures(source: str, batch: int | None, settings: Settings, error: Exception) -> Iterator[Case]:
    for precision, off in product(settings.precisions, settings.off):
        yield Case(source, batch, precision, failure=describe(error), job=job_of(source), off=off)
