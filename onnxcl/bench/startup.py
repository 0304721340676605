"""From the start of a process to its first result, and its peak memory, each time in a new process."""

import json
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import onnx

from onnxcl.bench import first_result, machine
from onnxcl.bench.agreement import relative_error
from onnxcl.bench.catalogue import check_inference, job_of, members, path_of
from onnxcl.bench.results import Results, Startup, finite_or_none, now
from onnxcl.bench.suite import Settings
from onnxcl.bench.text import decoder_file
from onnxcl.bench.workload import Workload, load_model, make_workload, tolerance_for
from onnxcl.converters import needs_conversion
from onnxcl.errors import Error, InputError
from onnxcl.graph.dtypes import Data
from onnxcl.runtime.opencl.device import Device, devices

RUNS = 3  # from the cache, and of onnxruntime, taking turns
_CACHES = ("ONNXCL_CACHE_DIR", "POCL_CACHE_DIR", "CUDA_CACHE_PATH", "NEO_CACHE_DIR")  # ours, and the drivers' own


class _Run(NamedTuple):
    seconds: float
    peak_bytes: int
    outputs: Any


def run_startups(settings: Settings, device: Device) -> Iterator[Results]:
    """The results so far, after each case."""
    chosen = members(settings.models, settings.batches)
    check_inference([source for source, _ in chosen if job_of(source) != "text"], "--startup")
    if settings.peers and list(settings.peers) != ["onnxruntime"]:
        raise InputError("--startup measures beside onnxruntime alone. Leave --peer out.")
    results = Results(now(), machine.hardware(device), machine.versions(), asdict(settings))
    for source, batches in chosen:
        for batch, precision in product(batches, settings.precisions):
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                startup = _measure(source, batch, precision, settings.threads, device, Path(folder))
            results = replace(results, startups=(*results.startups, startup))
            yield results


def _measure(
    source: str, batch: int | None, precision: str, threads: int | None, device: Device, folder: Path
) -> Startup:
    workload = make_workload(source, load_model(source), batch)
    path = _model_file(source, workload, folder)
    (folder / "calls.pickle").write_bytes(pickle.dumps(_calls(workload)))
    options = {"device": devices().index(device), "precision": precision, "threads": threads}
    # First, so that no timed process is the one that reads the driver from the disk.
    driver = _launch("driver", path, folder, options)
    first = _launch("onnxcl", path, folder, options)
    ours, theirs = [], []
    for _ in range(RUNS):
        ours.append(_launch("onnxcl", path, folder, options))
        theirs.append(_launch("onnxruntime", path, folder, {"threads": threads or machine.cpu_threads(device)}))
    error = max(relative_error(run.outputs, theirs[0].outputs) for run in (first, *ours))
    return Startup(
        source,
        workload.batch,
        precision,
        empty_cache_seconds=first.seconds,
        cached_seconds=statistics.median(run.seconds for run in ours),
        onnxruntime_seconds=statistics.median(run.seconds for run in theirs),
        cached_peak_bytes=statistics.median(run.peak_bytes for run in ours),
        idle_driver_bytes=driver.peak_bytes,
        onnxruntime_peak_bytes=statistics.median(run.peak_bytes for run in theirs),
        error=finite_or_none(error),
        agrees=error <= tolerance_for(workload, precision),
        empty_cache_peak_bytes=first.peak_bytes,
    )


def _model_file(source: str, workload: Workload, folder: Path) -> Path:
    """The user's own ONNX file if there is one, since where its weights lie bears on the time and the memory."""
    if (given := path_of(source)) and workload.text:
        return decoder_file(Path(given))
    if given and not needs_conversion(given):
        return Path(given)
    # A decoder's weights go beside it, as its exporters leave them.
    onnx.save(workload.model, path := folder / "model.onnx", save_as_external_data=workload.text is not None)
    return path


def _calls(workload: Workload) -> tuple[list[dict[str, Data]], dict[str, str]]:
    """What `first_result` reads. A language model takes its prompt, and in a token's case one token more."""
    if (text := workload.text) is None:
        return [dict(workload.feed)], {}
    feeds = [{**text.feed(text.prompt, 0), **text.empty_cache}]
    feeds += [text.feed([token], len(text.prompt)) for token in text.forced[:1]]
    return feeds, dict(text.presents)


def _launch(runtime: str, model: Path, folder: Path, options: Mapping[str, Any]) -> _Run:
    command = [sys.executable, "-P", first_result.__file__, runtime, str(model), str(folder), json.dumps(options)]
    environment = os.environ | {name: str(folder / name) for name in _CACHES}
    start, measured, last_line = time.perf_counter(), None, ""
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    ) as child:
        for line in child.stdout or ():
            if line.startswith("bytes "):
                measured = time.perf_counter() - start, int(line.split()[1])
            last_line = line.strip() or last_line
    if child.returncode or measured is None:
        raise Error(f"The process that starts {runtime} ended with status {child.returncode}: {last_line}")
    outputs = None if runtime == "driver" else pickle.loads((folder / "outputs.pickle").read_bytes())
    return _Run(*measured, outputs)
