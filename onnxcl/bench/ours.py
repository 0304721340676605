"""onnxcl as a contestant. It uses the public interface, but for the switches, rewinding a cache and a memory peak."""

import gc
import hashlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from onnxcl.bench.contestant import OURS, OURS_FROM_HOST, OURS_WITHOUT, PEAK_BYTES, Conditions, Contestant
from onnxcl.bench.decoding import decoding
from onnxcl.bench.switches import options_without
from onnxcl.bench.text import NEXT_TOKEN, Text
from onnxcl.bench.training import stepping
from onnxcl.bench.workload import Workload
from onnxcl.graph.dtypes import Data
from onnxcl.inference.session import InferenceSession
from onnxcl.runtime.array import Array, sliced, to_device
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
    if workload.text:
        contestant = decoding(
            OURS, device, "execute, with the cache donated", Decoder(session, workload.text), workload.text
        )
        contestant.prepare()
        contestant.call()
        return [replace(contestant, counts=_counts(session), plan=_digest(session, workload, conditions))]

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


class Decoder:
    def __init__(self, session: InferenceSession, text: Text) -> None:
        self._session, self._text, self._length = session, text, 0
        self._cache: dict[str, Any] = dict(text.empty_cache)
        self._results: dict[str, Array] = {}

    def feed(self, tokens: Sequence[int]) -> int:
        feed = self._text.feed(tokens, self._length) | self._cache
        self._results = results = self._session.execute(feed, donate=list(self._cache))
        self._cache = {past: results[present] for past, present in self._text.presents.items()}
        self._length += len(tokens)
        return int(results[NEXT_TOKEN].numpy()[0])

    def logits(self) -> Data:
        logits = self._results["logits"]
        return sliced(logits, 1, logits.shape[1] - 1, 1).numpy()

    def rewind(self, length: int) -> None:
        if length:
            self._cache = {name: sliced(x, 2, 0, length) for name, x in self._cache.items()}
        else:
            self._cache = dict(self._text.empty_cache)
        self._length = length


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
    gc.collect()  # what was freed meanwhile would be taken off this trainer's peak
    before = conditions.device._ledger.restart_peak()
    trainer = Trainer(
        workload.model,
        conditions.device,
        conditions.precision,
        0,
        loss="cross_entropy",
        optimizer=workload.optimizer,
        _options=options_without(conditions.off or ()),
    )
    step = partial(trainer.step, *workload.training_batch)
    contestant = stepping(OURS, device, "Trainer.step, with each batch from NumPy", step, conditions.repeats)
    return replace(contestant, counts={PEAK_BYTES: conditions.device.peak_bytes - before})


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
