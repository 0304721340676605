"""Holding a run's results against the list of known exceptions."""

import tomllib
from pathlib import Path

from tests.conformance.cases import FAILED, FALLBACK, ON_DEVICE

EXCEPTIONS = Path(__file__).with_name("exceptions.toml")
RANDOM = "random"
_WORDS = {ON_DEVICE: "passes on the device", FALLBACK: "passes with the fallback", FAILED: "fails"}


def read_exceptions(path=EXCEPTIONS):
    """The outcome that is listed for each case."""
    listed = {}
    for outcome, groups in tomllib.loads(path.read_text(encoding="utf-8")).items():
        for group in groups:
            if outcome not in (FALLBACK, FAILED, RANDOM) or not group.get("reason"):
                raise ValueError(f"{path}: each group is {FALLBACK}, {FAILED} or {RANDOM}, and gives a reason")
            for name in group["cases"]:
                if name in listed:
                    raise ValueError(f"{path}: {name} is listed twice")
                listed[name] = outcome
    return listed


def surprises(results, listed, existing):
    """A line for each result that is not as listed, and for each entry that names no case."""
    lines = [f"{name} is listed, but there is no such case" for name in listed if name not in existing]
    for name, result in results.items():
        if not _is_as_listed(result, listed.get(name, ON_DEVICE)):
            entry = f"is listed as {listed[name]}" if name in listed else "is not listed"
            lines.append(f"{name} {_WORDS[result.outcome]}, but {entry}. {result.detail}".strip())
    return lines


def _is_as_listed(result, entry):
    if entry == RANDOM:  # only the values may differ
        return result.outcome == ON_DEVICE or result.detail.startswith("AssertionError: Not equal to tolerance")
    return result.outcome == entry


def summary(results):
    outcomes = [result.outcome for result in results.values()]
    total, failed, on_device = len(outcomes), outcomes.count(FAILED), outcomes.count(ON_DEVICE)
    return [
        f"with the fallback:    {total - failed} of {total} ({(total - failed) / total:.2%})",
        f"with nothing on it:   {on_device} of {total} ({on_device / total:.2%})",
        f"{total - failed} passed, {failed} failed",
    ]
