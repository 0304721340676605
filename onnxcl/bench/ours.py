"""onnxcl as a contestant, through its public interface alone."""

from __future__ import annotations

from typing import Any

import numpy as np

from onnxcl.bench.contestant import OURS, OURS_FROM_HOST, Conditions, Contestant
from onnxcl.bench.workload import Workload
from onnxcl.inference.session import InferenceSession
from onnxcl.runtime.array import Array, to_device


def enter(workload: Workload, conditions: Conditions) -> list[Contestant]:
    # A session for each case: one that had seen another batch size would no longer specialise on this one.
    session = InferenceSession(
        workload.model, device=conditions.device, precision=conditions.precision, threads=conditions.threads
    )
    device = f"{session.device.name} ({session.device.platform})"

    def run() -> list[Any]:
        return session.run(None, workload.feed)

    run()
    counts = {"launches": session.stats().launches, "arena_bytes": session.stats().arena_bytes}
    if session.device.kind == "cpu":
        return [Contestant(OURS, device, "NumPy to NumPy", run, run, counts)]
    resident = {name: to_device(x, session.device) for name, x in workload.feed.items()}

    def execute() -> list[Any]:
        return [x.wait() if isinstance(x, Array) else x for x in session.execute(resident).values()]

    def fetch() -> list[Any]:
        return [np.asarray(x) if isinstance(x, Array) else x for x in execute()]

    return [
        Contestant(OURS, device, "data on the device", execute, fetch, counts),
        Contestant(OURS_FROM_HOST, device, "NumPy to NumPy", run, run),
    ]
