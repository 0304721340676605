"""One model's queue, and the threads that run its requests, alone or joined into batches.

One thread makes the calls that have a plan. It leaves the others to a second, which waits for the compiler.
"""

from __future__ import annotations

import bisect
import contextlib
import threading
import time
import warnings
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field

import numpy as np

from onnxcl.engine.interruptions import Cold, is_wanted, warm_only
from onnxcl.graph.dtypes import Data
from onnxcl.inference.row_independence import RowIndependence
from onnxcl.inference.session import InferenceSession


@dataclass(eq=False)
class _Job:
    feed: dict[str, Data]
    rows: int
    kind: Hashable  # equal for those that can be joined; None for one that must run alone
    arrived: float = field(default_factory=time.monotonic)
    future: Future[dict[str, Data]] = field(default_factory=Future)
    is_cold: bool = False  # it found no plan, and none has been made since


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
        self._rows = RowIndependence(session._origin)
        for port in (*session.get_inputs(), *session.get_outputs()):
            if port.shape and isinstance(port.shape[0], int):
                self._stop_batching(f"the first size of {port.name!r} is fixed")
        self._waiting: list[_Job] = []
        self._unplanned: dict[str, Data] | None = None  # a batch's feed to compile for, which nobody waits for
        lock = threading.RLock()
        self._changed, self._found_cold = threading.Condition(lock), threading.Condition(lock)
        self._is_closed = False
        self._threads = [
            threading.Thread(target=work, name=f"onnxcl-serve-{name}", daemon=True)
            for work in (self._run_warm, self._run_cold)
        ]
        for thread in self._threads:
            thread.start()

    def submit(self, feed: dict[str, Data]) -> Future[dict[str, Data]]:
        """Cancelling the future takes the request out of the queue, or ends its call before the next stage."""
        firsts = {x.shape[0] if x.ndim else 0 for x in feed.values()}
        rows = firsts.pop() if len(firsts) == 1 else 0
        job = _Job(feed, rows, frozenset((name, x.shape[1:], x.dtype) for name, x in feed.items()) if rows else None)
        job.future.add_done_callback(self._withdraw)
        with self._changed:
            self._waiting.append(job)
            self._changed.notify()
        return job.future

    def close(self, deadline: float) -> bool:
        """For when no request is waiting any more. Whether the threads had ended by that `time.monotonic`."""
        with self._changed:
            self._is_closed = True
            self._changed.notify()
            self._found_cold.notify()
        for thread in self._threads:
            thread.join(deadline - time.monotonic())
        return not any(thread.is_alive() for thread in self._threads)

    def _withdraw(self, future: Future[dict[str, Data]]) -> None:
        if future.cancelled():
            with self._changed:
                self._waiting = [job for job in self._waiting if job.future is not future]

    def _run_warm(self) -> None:
        warm_only.set(True)
        while not self._is_closed:
            self._answer(self._take_warm())

    def _take_warm(self) -> list[_Job]:
        with self._changed:
            while not self._is_closed:
                jobs, is_full = self._gather(is_cold=False)
                left = jobs[0].arrived + self._max_wait - time.monotonic() if jobs else None
                if left is not None and (is_full or left <= 0):
                    return self._take(jobs)
                self._changed.wait(left)
            return []

    def _run_cold(self) -> None:
        while not self._is_closed:
            self._compile_next()
            with self._changed:  # the new plan may serve the others too
                for job in self._waiting:
                    job.is_cold = False
                self._changed.notify()

    def _compile_next(self) -> None:
        with self._found_cold:
            self._found_cold.wait_for(lambda: self._gather(is_cold=True)[0] or self._unplanned or self._is_closed)
            jobs = self._take(self._gather(is_cold=True)[0])
            feed, self._unplanned = self._unplanned, None
        if jobs:
            self._answer(jobs)
        elif feed:
            with contextlib.suppress(Exception):  # its requests have been run one by one, and told of any fault
                if self._can_join(feed):
                    self._run(feed, lambda: not self._is_closed)

    def _gather(self, is_cold: bool) -> tuple[list[_Job], bool]:
        """The oldest request, so that none starves, with those that can join it. And whether that fills the batch."""
        waiting = (job for job in self._waiting if job.is_cold == is_cold)
        if (first := next(waiting, None)) is None:
            return [], False
        jobs, room = [first], 0 if first.kind is None else self._max_batch - first.rows
        for job in waiting:
            if job.kind == first.kind and 0 < job.rows <= room:
                jobs.append(job)
                room -= job.rows
        return jobs, room <= 0

    def _take(self, jobs: list[_Job]) -> list[_Job]:
        self._waiting = [job for job in self._waiting if job not in jobs]
        return jobs

    def _answer(self, jobs: list[_Job]) -> None:
        if cold := self._attempt(jobs):
            with self._found_cold:
                for job in cold:
                    if not job.future.cancelled():
                        job.is_cold = True
                        bisect.insort(self._waiting, job, key=lambda job: job.arrived)
                self._found_cold.notify()

    def _attempt(self, jobs: list[_Job]) -> list[_Job]:
        """Answers the requests, but for those that it returns, which have no plan even alone.

        A batch that fails is halved until the request at fault is alone: a bad index shows only on the device. So is
        one without a plan, since its parts may have one.
        """
        if not (jobs := [job for job in jobs if not job.future.cancelled()]):
            return []
        answers, is_cold = None, False
        try:
            answers = self._call(jobs)
        except Cold:
            if len(jobs) == 1:
                return jobs
            is_cold = True
        except Exception as error:
            if len(jobs) == 1:
                with contextlib.suppress(InvalidStateError):  # it was cancelled while it ran
                    jobs[0].future.set_exception(error)
                return []
        if answers is None:
            cold = self._attempt(jobs[: len(jobs) // 2]) + self._attempt(jobs[len(jobs) // 2 :])
            if is_cold and not cold:
                with self._found_cold:
                    self._unplanned = _joined(jobs)
                    self._found_cold.notify()
            return cold
        for job, answer in zip(jobs, answers, strict=True):
            with contextlib.suppress(InvalidStateError):
                job.future.set_result(dict(zip(self._outputs, answer, strict=True)))
        return []

    def _call(self, jobs: list[_Job]) -> list[Sequence[Data]] | None:
        """Each request's outputs, or None if they must run apart."""
        began, feed = time.monotonic(), jobs[0].feed if len(jobs) == 1 else _joined(jobs)
        if len(jobs) > 1 and not self._can_join(feed):
            return None
        results = self._run(feed, lambda: not all(job.future.cancelled() for job in jobs))
        self._on_call(len(jobs), time.monotonic() - began)
        if len(jobs) == 1:
            return [results]
        cuts = np.cumsum([job.rows for job in jobs[:-1]])
        return list(zip(*(np.split(x, cuts) for x in results), strict=True))

    def _run(self, feed: dict[str, Data], wanted: Callable[[], bool]) -> list[Data]:
        token = is_wanted.set(wanted)
        try:
            return self._session.run(self._outputs, feed)
        finally:
            is_wanted.reset(token)

    def _can_join(self, feed: dict[str, Data]) -> bool:
        """One client's answer must not depend on another's data."""
        if coupling := self._rows.coupling(feed, feed.keys()):
            self._stop_batching(coupling.cause)
        return coupling is None

    def _stop_batching(self, why: str) -> None:
        if self._max_batch > 1:
            warnings.warn(f"Requests for the model {self._name!r} will not be batched: {why}.", stacklevel=2)
            self._max_batch = 1


def _joined(jobs: list[_Job]) -> dict[str, Data]:
    return {name: np.concatenate([job.feed[name] for job in jobs]) for name in jobs[0].feed}
