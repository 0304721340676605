"""onnxcl as a contestant, through its public interface alone."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from onnxcl.bench.contestant import OURS, OURS_FROM_HOST, Conditions, Contestant
from onnxcl.bench.training import stepping
from onnxcl.bench.workload import Workload
from onnxcl.inference.session import InferenceSession
from onnxcl.runtime.array import Array, to_device
from onnxcl.training.trainer import Trainer


def enter(workload: Workload, conditions: Conditions) -> list[Contestant]:
    device = f"{conditions.device.name} ({conditions.device.platform})"
    if workload.job == "training":
        return [_trainer(workload, conditions, device)]
    # A session for each case: one that had seen another batch size would no longer specialise on this one.
    session = InferenceSession(
        workload.model, device=conditions.device, precision=conditions.precision, threads=conditions.threads
    )
    if workload.job == "bandwidth":
        return [_operator(session, workload, conditions.repeats, device)]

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


def _trainer(workload: Workload, conditions: Conditions, device: str) -> Contestant:
    trainer = Trainer(
        workload.model, conditions.device, conditions.precision, 0, loss="cross_entropy", optimizer=workload.optimizer
    )
    step = partial(trainer.step, *workload.feed.values())
    return stepping(OURS, device, "Trainer.step, with each batch from NumPy", step, conditions.repeats)


def _operator(session: InferenceSession, workload: Workload, repeats: int, device: str) -> Contestant:
    resident = {name: to_device(x, session.device) for name, x in workload.feed.items()}

    def call() -> list[Array]:
        for _ in range(repeats - 1):
            session.execute(resident)
        return [x.wait() for x in session.execute(resident).values()]

    call()
    counts = {"launches": session.stats().launches, "arena_bytes": session.stats().arena_bytes}
    return Contestant(OURS, device, "data on the device", call, lambda: [x.numpy() for x in call()], counts, repeats)
