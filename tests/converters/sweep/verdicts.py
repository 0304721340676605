"""A case is converted as a user would convert it, and its export must give TensorFlow's results on the device."""

import contextlib
import warnings
from typing import NamedTuple
from unittest import mock

import numpy as np

import onnxcl
from onnxcl.converters import export
from onnxcl.converters.check.reference import reference_session

# Of a value's own size plus the median size in its tensor. Attributes are float32, even where the data are wider.
_TOLERANCES = {"float64": 1e-6, "float32": 5e-5, "float16": 4e-3, "bfloat16": 3e-2}


class Fault(NamedTuple):
    kind: str  # "wrong" is silent; "fails" is an error of any other kind than the refusal that the table expects
    detail: str


def judge(row, case, *, quick=False, unaided=False):
    """A `Fault` or None. `quick` believes onnxruntime where it agrees, and `unaided` first gives no example."""
    function, present = case.source()
    assert present >= set(row.operations), f"the call lacks {set(row.operations) - present}"
    with mock.patch.object(export, "draw_samples", wraps=export.draw_samples) as sampling:
        try:
            model = _converted(function, case, unaided)
        except onnxcl.Error as error:
            is_named = any(name in str(error) for name in present) and not sampling.called
            return None if case.refusal and is_named else Fault("fails", " ".join(str(error).split()))
    if case.refusal:
        return Fault("fails", f"it is not refused: {case.refusal}")
    return run(row, case, model, quick=quick)


def _converted(function, case, unaided):
    if unaided:
        try:
            return onnxcl.convert(function)
        except onnxcl.Error as error:
            if "cannot be checked" not in str(error):
                raise
    return onnxcl.convert(function, example={x.name: y for x, y in zip(case.specs, case.feeds[0].inputs, strict=True)})


def run(row, case, model, *, quick=False):
    feeds = _doubtful(model, case) if quick else case.feeds
    if not feeds:
        return None
    may_fall_back = row.fallback(case.form) if callable(row.fallback) else row.fallback
    feed = feeds[0]
    try:
        with (
            warnings.catch_warnings(action="ignore", category=onnxcl.FallbackWarning),
            onnxcl.InferenceSession(model, **({} if may_fall_back else {"fallback": "error"})) as session,
        ):
            for feed in feeds:
                if found := difference(case, feed, session.run(None, _named(model, feed))):
                    return Fault("wrong", f"{_described(feed)}: {found}")
    except onnxcl.Error as error:
        return Fault("fails", f"{_described(feed)}: {' '.join(str(error).split())}")
    return None


def _doubtful(model, case):
    session, doubtful = reference_session(model), []
    for feed in case.feeds:
        with contextlib.suppress(Exception), np.errstate(all="ignore"):
            if not difference(case, feed, session.run(None, _named(model, feed))):
                continue
        doubtful.append(feed)
    return doubtful


def _named(model, feed):
    return {port.name: x for port, x in zip(model.graph.input, feed.inputs, strict=True)}


def _described(feed):
    shown = (x.tolist() if x.size < 5 and x.size else f"{x.dtype}{list(x.shape)}" for x in feed.inputs)
    return f"{feed.kind} values ({', '.join(map(str, shown))})"


def difference(case, feed, results):
    coarsest = max((_TOLERANCES.get(x.dtype.name, 0) for x in feed.inputs), default=0)
    for number, (ours, *theirs) in enumerate(zip(results, *feed.answers, strict=True)):
        ours, first = np.asarray(ours), theirs[0]
        if (ours.shape, ours.dtype) != (first.shape, first.dtype):
            return f"output {number} is {ours.dtype}{list(ours.shape)}, not {first.dtype}{list(first.shape)}"
        wrong = ~np.any([_close(ours, answer, coarsest, feed.slack) for answer in theirs], axis=0)
        if wrong.any():
            place = tuple(np.argwhere(wrong)[0].tolist())
            there = [x[place].item() for x in feed.inputs if x.shape == ours.shape]
            return (
                f"output {number} has {ours[wrong][:4]} for {first[wrong][:4]} in {wrong.sum()} of {wrong.size} places,"
                f" first at {place} where inputs are {there}"
            )
    return None


def _close(ours, theirs, coarsest, slack):
    if slack:
        return np.abs(ours.astype(float) - theirs) <= slack
    if (tolerance := _TOLERANCES.get(theirs.dtype.name)) is None:
        return ours == theirs
    smallest = float(np.finfo(np.float16 if theirs.dtype == np.float16 else np.float32).tiny)  # may be flushed
    ours, theirs, tolerance = ours.astype(float), theirs.astype(float), max(tolerance, coarsest)
    sizes = np.abs(theirs[(np.abs(theirs) < 1e38) & (theirs != 0)])  # a limit of the type says nothing of the scale
    typical = np.median(sizes) if sizes.size else 0
    return np.isclose(ours, theirs, tolerance, tolerance * typical + smallest, equal_nan=True)
