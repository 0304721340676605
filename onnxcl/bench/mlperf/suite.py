"""Every model in every scenario: checked against onnxruntime, and then timed or scored."""

import importlib.util
import math
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from onnxcl.bench import machine
from onnxcl.bench.agreement import relative_error
from onnxcl.bench.catalogue import check_inference, members
from onnxcl.bench.contest import describe
from onnxcl.bench.mlperf.samples import Samples, classes, labelled, seeded
from onnxcl.bench.mlperf.scenarios import ATTEMPTS, Demands, first_settings, next_settings, why_invalid
from onnxcl.bench.peers.onnxruntime import open_reference
from onnxcl.bench.results import LoadGenRun, Results, Score, finite_or_none, now
from onnxcl.bench.suite import Settings
from onnxcl.bench.timing import interleave
from onnxcl.bench.workload import Workload, load_model, tolerance_for
from onnxcl.data.model_file import ModelFile
from onnxcl.errors import InputError
from onnxcl.graph.dtypes import Data
from onnxcl.inference.session import InferenceSession
from onnxcl.runtime.opencl.device import Device
from onnxcl.training.datasets.loading import load_test_set

_LEAST_ACCURACY = 0.99  # as a fraction of onnxruntime's, as in MLPerf's rules
_LONG = 60  # seconds, of which a user should be told beforehand
_TRIAL = 0.1  # the fraction of a run's length that is spent beforehand, to learn the time of a call


@dataclass(frozen=True)
class Request:
    scenarios: Sequence[str]
    demands: Demands
    data: Path | None = None  # a labelled set, for accuracy instead of speed
    preprocess: str | None = None
    crop: float | None = None
    image_size: tuple[int, int] | None = None
    logs: Path | None = None  # where LoadGen's own files are kept


def run_loadgen(settings: Settings, request: Request, device: Device, say: Callable[[str], None]) -> Iterator[Results]:
    """The results so far, after each run."""
    check_inference(settings.models, "LoadGen")
    if importlib.util.find_spec("mlperf_loadgen") is None:
        raise InputError("MLCommons' LoadGen is not installed: pip install mlcommons-loadgen.")
    say = cache(say)  # each notice once
    if request.logs:
        request.logs.mkdir(parents=True, exist_ok=True)
    facts = {"scenarios": request.scenarios, **asdict(request.demands), "data": request.data and str(request.data)}
    results = Results(now(), machine.hardware(device), {}, asdict(settings) | facts)
    for source, batches in members(settings.models, settings.batches):
        for scenario, precision in product(request.scenarios, settings.precisions):
            for batch in [None] if scenario == "SingleStream" else batches:
                run = LoadGenRun(source, batch, precision, scenario, "ok")
                with tempfile.TemporaryDirectory() as scratch:
                    name = re.sub(r"[^\w.]+", "-", f"{run.label}, {'accuracy' if request.data else 'performance'}")
                    folder = request.logs / name.strip("-.") if request.logs else Path(scratch)
                    try:
                        run = _run(run, request, device, settings.threads, folder, say)
                    except Exception as error:
                        run = replace(run, status="failed", reason=describe(error))
                results = replace(results, versions=machine.versions(), loadgen=(*results.loadgen, run))
                yield results


class _Runner:
    """A session, which gets only sizes of batch that it has seen before the clock starts."""

    def __init__(self, session: InferenceSession, samples: Samples, scenario: str) -> None:
        self.session, self.samples = session, samples
        self.sizes = [samples.batch]
        if scenario == "Server" and not samples.is_fixed:  # where a batch is whatever has gathered
            powers_of_two = [2**n for n in range(math.ceil(math.log2(samples.batch)))]
            self.sizes = [*powers_of_two, samples.batch]

    def feed(self, count: int) -> dict[str, Data]:
        return self.samples.feed([n % self.samples.count for n in range(count)], count)

    def answer(self, numbers: Sequence[int]) -> Data | None:
        size = next(size for size in self.sizes if size >= len(numbers))
        outputs = self.session.run(None, self.samples.feed(numbers, size))
        return None if self.samples.labels is None else classes(outputs, size)


def _run(
    run: LoadGenRun, request: Request, device: Device, threads: int | None, folder: Path, say: Callable[[str], None]
) -> LoadGenRun:
    from onnxcl.bench.mlperf.loadgen import logged_classes, run_test

    model = load_model(run.model)
    if request.data:
        origin = ModelFile(Path(run.model) if Path(run.model).exists() else None)
        data = load_test_set(request.data, model, origin, request.preprocess, request.crop, request.image_size)
        for notice in data.notices:
            say(notice)
        samples = labelled(data, model, run.batch)
    else:
        samples = seeded(run.model, model, run.batch)
    with InferenceSession(model, device=device, precision=run.precision, threads=threads) as session:
        runner, workload = _Runner(session, samples, run.scenario), Workload(model, {}, run.model)
        reference = open_reference(workload, threads or machine.cpu_threads(device))
        # Twice, since a later size may replace the plan of an earlier one.
        feeds = [runner.feed(size) for size in runner.sizes * 2]
        error = max(relative_error(session.run(None, feed), reference.run(None, feed)) for feed in feeds)
        run = replace(run, batch=samples.batch, error=finite_or_none(error))
        tolerance = tolerance_for(workload, run.precision)
        if error > tolerance:
            reason = f"Its outputs differ from onnxruntime's by {error:.1e}, over {tolerance:.0e}."
            return replace(run, status="mismatch", reason=reason)
        full = [n % samples.count for n in range(samples.batch)]
        call = interleave({"": lambda: runner.answer(full)}, min(1, _TRIAL * request.demands.seconds))[""].median
        settings = first_settings(run.scenario, request.demands, call, samples.batch)
        if request.data:
            run_test(run.scenario, settings, runner.answer, samples.count, samples.batch, folder, accuracy=True)
            run = replace(run, attempts=1, settings=settings)
            return _scored(run, logged_classes(folder, samples.count), samples, reference)
        while True:
            lasts = settings["min_query_count"] / settings.get("server_target_qps", math.inf)
            if lasts > _LONG:
                say(f"{run.label}: LoadGen needs {settings['min_query_count']} queries, which take {lasts:.0f} s.")
            log = run_test(run.scenario, settings, runner.answer, samples.count, samples.batch, folder)
            run = replace(run, attempts=run.attempts + 1, settings=settings, log=log)
            if log["result_validity"] == "VALID":
                return replace(run, status="VALID")
            reason, following = why_invalid(settings, log), next_settings(run.scenario, request.demands, settings, log)
            if following is None or run.attempts == ATTEMPTS:
                return replace(run, status="INVALID", reason=reason)
            say(f"{run.label}: attempt {run.attempts} was INVALID, so another follows. {reason.split('. Try')[0]}")
            settings = following


def _scored(run: LoadGenRun, ours: Data, samples: Samples, reference: Any) -> LoadGenRun:
    size, numbers = samples.batch, range(samples.count)
    feeds = (samples.feed(numbers[start : start + size], size) for start in numbers[::size])
    theirs = np.concatenate([classes(reference.run(None, feed), size) for feed in feeds])[: samples.count]
    correct, onnxruntime_correct = int(np.sum(ours == samples.labels)), int(np.sum(theirs == samples.labels))
    run = replace(run, score=Score(samples.count, correct, onnxruntime_correct, int(np.sum(ours != theirs))))
    if correct < _LEAST_ACCURACY * onnxruntime_correct:
        return replace(run, status="mismatch", reason=f"That is below {_LEAST_ACCURACY:.0%} of onnxruntime's.")
    return run
