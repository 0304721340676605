"""One model's queue, and the thread that runs its requests, alone or joined into batches."""

from __future__ import annotations

import threading
import time
import warnings
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np

from onnxcl.graph.dtypes import Data
from onnxcl.inference.session import InferenceSession


@dataclass(eq=False)
class _Job:
    feed: dict[str, Data]
    rows: int
    kind: Hashable  # equal for those that can be joined; None for one that must run alone
    arrived: float = field(default_factory=time.monotonic)
    future: Future[dict[str, Data]] = field(default_factory=Future)


class Batcher:
    def __init__(
        self,
        name: str,
        session: InferenceSession,
        outputs: Sequence[str],
        max_batch: int,
        max_wait: float,
        on_call: Callable[[int, float], None],
    ) -> None:
        """`max_batch` counts rows and `max_wait` seconds. `on_call` hears each call's requests and seconds."""
        self._name, self._session, self._outputs, self._on_call = name, session, list(outputs), on_call
        self._max_batch, self._max_wait = max_batch, max_wait
        for port in (*session.get_inputs(), *session.get_outputs()):
            if port.shape and isinstance(port.shape[0], int):
                self._stop_batching(f"the first size of {port.name!r} is fixed")
        self._waiting: list[_Job] = []
        self._changed = threading.Condition()
        self._is_closed = False
        self._thread = threading.Thread(target=self._work, name=f"onnxcl-serve-{name}", daemon=True)
        self._thread.start()

    def submit(self, feed: dict[str, Data]) -> Future[dict[str, Data]]:
        firsts = {x.shape[0] if x.ndim else 0 for x in feed.values()}
        rows = firsts.pop() if len(firsts) == 1 else 0
        job = _Job(feed, rows, frozenset((name, x.shape[1:], x.dtype) for name, x in feed.items()) if rows else None)
        with self._changed:
            self._waiting.append(job)
            self._changed.notify()
        return job.future

    def close(self) -> None:
        """After the requests that are waiting."""
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        self._thread.join()

    def _work(self) -> None:
        while jobs := self._take():
            if jobs := [job for job in jobs if job.future.set_running_or_notify_cancel()]:
                self._answer(jobs)

    def _take(self) -> list[_Job]:
        """The oldest request, so that none starves, with those that can join it."""
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._is_closed)
            if not self._waiting:
                return []
            left = self._waiting[0].arrived + self._max_wait - time.monotonic()
            self._changed.wait_for(lambda: self._gather()[1] or self._is_closed, left)
            jobs, _ = self._gather()
            self._waiting = [job for job in self._waiting if job not in jobs]
            return jobs

    def _gather(self) -> tuple[list[_Job], bool]:
        """And whether the batch is as full as it can get."""
        first, *others = self._waiting
        jobs, room = [first], 0 if first.kind is None else self._max_batch - first.rows
        for job in others:
            if job.kind == first.kind and 0 < job.rows <= room:
                jobs.append(job)
                room -= job.rows
        return jobs, room <= 0

    def _answer(self, jobs: list[_Job]) -> None:
        """A batch that fails is halved until the request at fault is alone: a bad index shows only on the device."""
        try:
            answers = self._call(jobs)
        except Exception as error:
            if len(jobs) == 1:
                jobs[0].future.set_exception(error)
                return
            answers = None
        if answers is None:
            self._answer(jobs[: len(jobs) // 2])
            self._answer(jobs[len(jobs) // 2 :])
            return
        for job, answer in zip(jobs, answers, strict=True):
            job.future.set_result(dict(zip(self._outputs, answer, strict=True)))

    def _call(self, jobs: list[_Job]) -> list[Sequence[Data]] | None:
        """Each request's outputs, or None if the batch's cannot be shared out."""
        feed, began = jobs[0].feed, time.monotonic()
        if len(jobs) > 1:
            feed = {name: np.concatenate([job.feed[name] for job in jobs]) for name in feed}
        results = self._session.run(self._outputs, feed)
        self._on_call(len(jobs), time.monotonic() - began)
        for name, x in zip(self._outputs, results, strict=True):
            if jobs[0].rows and np.shape(x)[:1] != (sum(job.rows for job in jobs),):
                self._stop_batching(f"{name!r} does not have a row for each row of the inputs")
                return None if len(jobs) > 1 else [results]
        if len(jobs) == 1:
            return [results]
        cuts = np.cumsum([job.rows for job in jobs[:-1]])
        return list(zip(*(np.split(x, cuts) for x in results), strict=True))

    def _stop_batching(self, why: str) -> None:
        if self._max_batch > 1:
            warnings.warn(f"Requests for the model {self._name!r} will not be batched: {why}.", stacklevel=2)
            self._max_batch = 1
