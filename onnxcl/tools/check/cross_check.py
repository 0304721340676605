"""Cross-checking a model against onnxruntime."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from onnxcl.engine.feeds import Port, accept_feed, random_feed
from onnxcl.engine.values import on_host
from onnxcl.errors import Error
from onnxcl.importer.model import Model, ModelSource
from onnxcl.inference.session import InferenceSession, check_options
from onnxcl.tools.check.comparison import compare
from onnxcl.tools.check.diagnosis import Diagnosis
from onnxcl.tools.check.node_cases import is_random
from onnxcl.tools.check.reference import Reference
from onnxcl.tools.check.sensitivity import Spread
from onnxcl.tools.check.tolerance import choose_tolerance


@dataclass(frozen=True)
class Report:
    """What `check` found. It is true when `ok` is, and `str()` gives it in words."""

    device: str
    errors: dict[str, float]  # by output: the largest error over the largest value
    problems: dict[str, str]  # how each output that is wrong differs
    tolerance: float
    tolerance_reason: str
    sensitivity: dict[str, float]  # by output that is right beyond the tolerance: how far rounding alone moves it
    first_difference: str | None  # the name of a node that is wrong although its inputs are right
    fallback: tuple[str, ...]  # the names of the nodes that ran on the CPU
    notes: tuple[str, ...]  # what else a reader must know

    @property
    def ok(self) -> bool:
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        verdict = "OK: agrees with" if self.ok else "MISMATCH: differs from"
        outputs = (
            f"  {name!r}: error {error:.2g}" + (f"; {self.problems[name]}" if name in self.problems else "")
            for name, error in self.errors.items()
        )
        tolerance = f"  tolerance {self.tolerance:.0e} of the largest value, as {self.tolerance_reason}"
        return "\n".join([f"{verdict} onnxruntime on {self.device}", *outputs, tolerance, *self.notes])


def check(model: ModelSource, feed: Mapping[str, Any] | None = None, **options: Any) -> Report:
    """Run a model on the device and in onnxruntime, and compare the outputs.

    `options` are those of `InferenceSession`. Without a `feed` the inputs are seeded random data, of the sizes in
    `shapes` where that is given. Integers and strings must be equal, and NaN and infinity must be in the same places.
    """
    check_options(name for name in options if name != "_options")
    parsed, shapes = Model(model), options.pop("shapes", None)
    with InferenceSession(parsed.proto, **options) as session:
        checker = Checker(parsed, session, model if isinstance(model, str | os.PathLike) else None, **options)
        return checker.check(random_feed(parsed.inputs, shapes) if feed is None else feed)


class Checker:
    """Checks one session, which was made with `options`, on any number of feeds."""

    def __init__(
        self, model: Model, session: InferenceSession, path: str | os.PathLike[str] | None = None, **options: Any
    ) -> None:
        self._model, self._session = model, session
        self._options: dict[str, Any] = {**options, "device": session.device, "fallback": "allow"}
        self._reference = Reference(model.proto, path)
        self._precision: str = options.get("precision", "fp32")
        self._tolerance = choose_tolerance(model.proto, self._precision)

    def check(self, feed: Mapping[str, Any]) -> Report:
        model, session = self._model, self._session
        ports = {value.name: Port(value) for value in model.proto.graph.input}
        feed = accept_feed(feed, ports, [value.name for value in model.inputs], session.device)
        actual = dict(zip((value.name for value in model.outputs), session.run(None, feed), strict=True))
        expected = self._reference.run(feed, actual)
        differences = {name: compare(actual[name], expected[name], self._tolerance) for name in actual}
        problems = {name: found.problem for name, found in differences.items() if found.problem}
        fallen = [n for n, node in enumerate(session.explain(feed).nodes) if node.fallback is not None]
        notes = [
            f"{name!r} holds no finite value, so its agreement says little. Check with real inputs."
            for name, x in expected.items()
            if name not in problems and _has_no_finite_value(x)
        ]
        if fallen:
            listed = ", ".join(map(model.label, fallen[:3])) + (", ..." if len(fallen) > 3 else "")
            notes.append(
                f"{len(fallen)} of {len(model.nodes)} nodes ran on the CPU fallback, "
                f"where onnxruntime is only compared with itself: {listed}."
            )
        culprit, sensitivity = None, {}
        if problems:
            arrays = {name: on_host(x) for name, x in feed.items()}
            diagnosis = Diagnosis(model, arrays, list(problems), self._on_device, self._precision)
            for name in list(problems):
                if diagnosis.is_every_node_right and diagnosis.is_rounding(name, actual[name], expected[name]):
                    del problems[name]
                    sensitivity[name] = diagnosis.spreads[name].worst
                    notes.append(_sensitivity_note(name, diagnosis.spreads[name]))
            if problems:
                culprit, note = self._find_culprit(diagnosis, next(iter(problems)))
                notes.append(note)
        return Report(
            device=session.device.name,
            errors={name: found.error for name, found in differences.items()},
            problems=problems,
            tolerance=self._tolerance.value,
            tolerance_reason=self._tolerance.reason,
            sensitivity=sensitivity,
            first_difference=culprit,
            fallback=tuple(map(model.name, fallen)),
            notes=tuple(notes),
        )

    def _find_culprit(self, diagnosis: Diagnosis, output: str) -> tuple[str | None, str]:
        """The name of the node at fault, if there is one, and what to say."""
        model, number = diagnosis.model, diagnosis.wrong_node
        if number is None:
            with suppress(Error):  # only a diagnosis: the mismatch is reported with or without it
                number = diagnosis.first_to_differ(output)
                if number is not None and not is_random(model.nodes[number]) and diagnosis.only_magnifies(number):
                    return None, f"No node was found wrong, but {model.label(number)} magnifies a small difference."
        if number is None:
            return None, "The first node that differs could not be found."
        note = f"The first node that differs is {model.label(number)}."
        if is_random(model.nodes[number]):
            note += " It draws random numbers, which no two runtimes share."
        elif diagnosis.is_every_node_right:
            note += " It is right alone, so the fault lies in its fusion with other nodes."
        return model.name(number), note

    def _on_device(self, proto: onnx.ModelProto, feed: dict[str, Any]) -> dict[str, Any]:
        with InferenceSession(proto, **self._options) as session:
            return dict(zip((value.name for value in proto.graph.output), session.run(None, feed), strict=True))


def _sensitivity_note(name: str, spread: Spread) -> str:
    amount = f"{spread.worst:.2g}" + (f", and its size by {spread.resized}" if spread.resized else "")
    return (
        f"{name!r} is sensitive: rounding alone moves onnxruntime's own result by {amount}. "
        "Every node behind it is right on onnxruntime's inputs."
    )


def _has_no_finite_value(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "f" and not np.isfinite(value).any()
