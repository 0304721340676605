"""What the commands that run a model begin with: a model on a device, and its inputs."""

from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from onnxcl.cli import options
from onnxcl.cli.terminal import notify
from onnxcl.data.inputs import read_inputs
from onnxcl.engine.engine import Engine
from onnxcl.engine.feeds import Port, accept_feed
from onnxcl.importer.model import Model
from onnxcl.inference.session import InferenceSession
from onnxcl.plan.target import Options
from onnxcl.runtime.opencl.device import choose_device
from onnxcl.tools.check.cross_check import Checker, Report
from onnxcl.tools.tune import Tuning, tune


class Job:
    def __init__(self, model: Path, given: options.Inputs, target: options.Target) -> None:
        # What fails at once comes before a conversion, which may take a minute.
        sizes = options.parse_shapes(given.shapes)
        self._options: dict[str, Any] = target.keywords() | {"device": choose_device(target.device)}
        self._path = options.onnx_path(model)
        self._model = Model(self._path)
        preprocess = given.preprocess.value if given.preprocess else None
        self.inputs = read_inputs(self._model, given.sources or [], sizes, preprocess, given.crop, model)
        for notice in self.inputs.notices:
            notify(notice)
        self.session = InferenceSession(self._path, **self._options)

    def check(self) -> Report:
        """The report on the first batch that differs, or else on the one with the largest error."""
        checker, reports = Checker(self._model, self.session, self._path, **self._options), []
        for batch in self.inputs.batches():
            reports.append(report := checker.check(batch.feed))
            if not report.ok:
                if batch.paths:
                    notify(f"The mismatch is on {', '.join(map(str, batch.paths))}.")
                return report
        return max(reports, key=lambda report: max(report.errors.values()))

    def tune(self, seconds: float, progress: Callable[[float], None]) -> Tuning:
        ports = {value.name: Port(value) for value in self._model.proto.graph.input}
        required = [value.name for value in self._model.inputs]
        feed = accept_feed(next(self.inputs.batches()).feed, ports, required, self.session.device)
        engine = Engine(self.session.device, Options(precision=self._options["precision"]))
        return tune(self._model, feed, engine, seconds, progress)


def report_fields(report: Report) -> dict[str, Any]:
    return {"ok": report.ok, **asdict(report)}
