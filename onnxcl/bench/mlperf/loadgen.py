"""One test by LoadGen: the system that answers its queries, and what its logs say afterwards."""

import json
import queue
import signal
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import mlperf_loadgen as lg
import numpy as np

from onnxcl.graph.dtypes import Data

# Runs the samples with these numbers. It gives the class of each if accuracy is measured.
Answer: TypeAlias = Callable[[Sequence[int]], Data | None]


class _SystemUnderTest:
    def __init__(self, answer: Answer, batch: int) -> None:
        self._answer, self._batch = answer, batch
        self._waiting: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.failure: Exception | None = None

    def respond(self, samples: Sequence[Any]) -> None:
        for start in range(0, len(samples), self._batch):
            batch, classes = samples[start : start + self._batch], None
            if self.failure is None:
                try:
                    classes = self._answer([sample.index for sample in batch])
                except Exception as error:  # LoadGen would wait for ever for a sample that got no response
                    self.failure = error
            size, address = (0, 0) if classes is None else (classes.itemsize, classes.ctypes.data)
            responses = [lg.QuerySampleResponse(x.id, address + n * size, size) for n, x in enumerate(batch)]
            lg.QuerySamplesComplete(responses)

    def enqueue(self, samples: Sequence[Any]) -> None:
        for sample in samples:
            self._waiting.put(sample)

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Queries arrive whether or not we are ready, so another thread takes whatever has gathered."""

        def serve() -> None:
            while (first := self._waiting.get()) is not None:
                more = min(self._waiting.qsize(), self._batch - 1)
                self.respond([first, *(self._waiting.get() for _ in range(more))])

        thread = threading.Thread(target=serve, daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._waiting.put(None)
            thread.join()


def run_test(
    scenario: str,
    settings: Mapping[str, float],
    answer: Answer,
    count: int,
    batch: int,
    folder: Path,
    *,
    accuracy: bool = False,
) -> dict[str, Any]:
    """The results in LoadGen's log, by its names. It leaves its files in `folder`."""
    test, logs = lg.TestSettings(), lg.LogSettings()
    test.scenario = getattr(lg.TestScenario, scenario)
    test.mode = lg.TestMode.AccuracyOnly if accuracy else lg.TestMode.PerformanceOnly
    for name, value in settings.items():
        setattr(test, name, value)
    folder.mkdir(parents=True, exist_ok=True)
    detail = folder / "mlperf_log_detail.txt"
    detail.write_bytes(b"")  # LoadGen tells nobody when it cannot write
    logs.log_output.outdir, logs.enable_trace = str(folder), False
    system = _SystemUnderTest(answer, batch)
    sut = lg.ConstructSUT(system.enqueue if scenario == "Server" else system.respond, lambda: None)
    qsl = lg.ConstructQSL(count, count, lambda numbers: None, lambda numbers: None)
    try:
        with system.serving(), _fatal_interrupts():
            # No name for the last file, or an audit.config in the current folder would change the test.
            lg.StartTestWithLogSettings(sut, qsl, test, logs, "")
    finally:
        lg.DestroyQSL(qsl)
        lg.DestroySUT(sut)
    if system.failure:
        raise system.failure
    lines = detail.read_text(encoding="utf-8", errors="replace").splitlines()
    wanted = (':::MLLOG {"key": "result_', ':::MLLOG {"key": "early_stopping_')
    records = [
        json.loads(line.removeprefix(":::MLLOG"), parse_constant=str) for line in lines if line.startswith(wanted)
    ]
    return {record["key"]: record["value"] for record in records}


def logged_classes(folder: Path, count: int) -> Data:
    """The responses as LoadGen recorded them, so that a score covers its handling of the samples too."""
    found = np.full(count, -1, np.int64)
    for record in json.loads((folder / "mlperf_log_accuracy.json").read_bytes()):
        found[record["qsl_idx"]] = np.frombuffer(bytes.fromhex(record["data"]), np.int64)[0]
    return found


@contextmanager
def _fatal_interrupts() -> Iterator[None]:
    """A test cannot be cancelled, and an exception that is thrown through LoadGen crashes it. So Ctrl-C just kills."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
