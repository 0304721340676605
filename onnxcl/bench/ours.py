"""onnxcl as a contestant. But for the switches, it uses the public interface alone."""

import hashlib
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from onnxcl.bench.contestant import OURS, OURS_FROM_HOST, OURS_WITHOUT, Conditions, Contestant
from onnxcl.bench.switches import options_without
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
        workload.model,
        device=conditions.device,
        precision=conditions.precision,
        threads=conditions.threads,
        _options=options_without(conditions.off or ()),
    )
    if workload.job == "bandwidth":
        return [_operator(session, workload, conditions, device)]

    def run() -> list[Any]:
        return session.run(None, workload.feed)

    run()
    counts, plan = _counts(session), _digest(session, workload, conditions)
    if session.device.kind == "cpu":
        return [Contestant(OURS, device, "NumPy to NumPy", run, run, counts, plan=plan)]
    resident = {name: to_device(x, session.device) for name, x in workload.feed.items()}

    def execute() -> list[Any]:
        return [x.wait() if isinstance(x, Array) else x for x in session.execute(resident).values()]

    def fetch() -> list[Any]:
        return [np.asarray(x) if isinstance(x, Array) else x for x in execute()]

    return [
        Contestant(OURS, device, "data on the device", execute, fetch, counts, plan=plan),
        Contestant(OURS_FROM_HOST, device, "NumPy to NumPy", run, run),
    ]


def enter_without(workload: Workload, conditions: Conditions, off: tuple[str, ...]) -> list[Contestant]:
    return [replace(enter(workload, replace(conditions, off=off))[0], name=OURS_WITHOUT)]


def _counts(session: InferenceSession) -> dict[str, int]:
    stats = session.stats()
    return {"launches": stats.launches, "arena_bytes": stats.arena_bytes}


def _digest(session: InferenceSession, workload: Workload, conditions: Conditions) -> str:
    """A hash of the plan. It covers the kernels' source, since they are named by a hash of that."""
    if conditions.off is None:
        return ""
    explanation = session.explain(workload.feed)
    return hashlib.sha256(repr((explanation.launches, explanation.arena_bytes)).encode()).hexdigest()[:16]


def _trainer(workload: Workload, conditions: Conditions, device: str) -> Contestant:
    trainer = Trainer(
        workload.model,
        conditions.device,
        conditions.precision,
        0,
        loss="cross_entropy",
        optimizer=workload.optimizer,
        _options=options_without(conditions.off or ()),
    )
    step = partial(trainer.step, *workload.feed.values())
    return stepping(OURS, device, "Trainer.step, with each batch from NumPy", step, conditions.repeats)


def _operator(session: InferenceSession, workload: Workload, conditions: Conditions, device: str) -> Contestant:
    repeats = conditions.repeats
    resident = {name: to_device(x, session.device) for name, x in workload.feed.items()}

    def call() -> list[Array]:
        for _ in range(repeats - 1):
            session.execute(resident)
        return [x.wait() for x in session.execute(resident).values()]

    call()
    counts, plan = _counts(session), _digest(session, workload, conditions)
    return Contestant(
        OURS, device, "data on the device", call, lambda: [x.numpy() for x in call()], counts, repeats, plan
    )
