"""One model's queue, and the threads that run its requests, alone or joined into batches.

A call is warm if the session has a plan for it, and cold if it must wait for the compiler. Each kind has a thread, so
that a compilation delays no warm call. Every request starts on the warm thread.
"""

import bisect
import contextlib
import threading
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from itertools import accumulate

import numpy as np

from onnxcl.engine.interruptions import Cold, is_wanted, warm_only
from onnxcl.graph.dtypes import Data
from onnxcl.inference.row_independence import RowIndependence
from onnxcl.inference.session import InferenceSession

_Tensors = dict[str, Data]


class _Job:
    """A request in the queue."""

    def __init__(self, feed: _Tensors) -> None:
        self.feed = feed
        first_sizes = {x.shape[0] if x.ndim else 0 for x in feed.values()}
        self.rows = first_sizes.pop() if len(first_sizes) == 1 else 0  # a request with 0 must run alone
        self.row_types = {name: (x.shape[1:], x.dtype) for name, x in feed.items()}  # equal for those that can join
        self.arrived = time.monotonic()
        self.future: Future[_Tensors] = Future()
        self.is_cold = False  # it found no plan, and none has been made since


class Batcher:
    def __init__(
        self,
        name: str,
        session: InferenceSession,
        outputs: Sequence[str],
        max_rows: int,
        max_wait_seconds: float,
        on_call: Callable[[int, float], None],
    ) -> None:
        """After each call of the model, `on_call` is told its number of requests and its seconds."""
        self._name, self._session, self._outputs, self._on_call = name, session, list(outputs), on_call
        self._max_rows, self._max_wait_seconds = max_rows, max_wait_seconds
        self._independence = RowIndependence(session._origin)
        for port in (*session.get_inputs(), *session.get_outputs()):
            if port.shape and isinstance(port.shape[0], int):
                self._stop_batching(f"the first size of {port.name!r} is fixed")
        self._queue: list[_Job] = []  # in order of arrival
        self._to_precompile: _Tensors | None = None  # a batch that lacked a plan, whose requests then ran apart
        self._is_closed = False
        self._lock = threading.RLock()
        self._warm_work, self._cold_work = threading.Condition(self._lock), threading.Condition(self._lock)
        self._threads = [
            threading.Thread(target=loop, name=f"onnxcl-serve-{name}", daemon=True)
            for loop in (self._warm_loop, self._cold_loop)
        ]
        for thread in self._threads:
            thread.start()

    def submit(self, feed: _Tensors) -> Future[_Tensors]:
        """Queues a request. Cancelling the future takes it out of the queue, or ends its call before the next stage."""
        job = _Job(feed)
        job.future.add_done_callback(self._forget_if_cancelled)
        with self._lock:
            self._queue.append(job)
            self._warm_work.notify()
        return job.future

    def close(self, deadline: float) -> bool:
        """Call it once no request is waiting. True if the threads end by `deadline`, a `time.monotonic`."""
        with self._lock:
            self._is_closed = True
            self._warm_work.notify()
            self._cold_work.notify()
        for thread in self._threads:
            thread.join(deadline - time.monotonic())
        return not any(thread.is_alive() for thread in self._threads)

    def _forget_if_cancelled(self, future: Future[_Tensors]) -> None:
        if future.cancelled():
            with self._lock:
                self._queue = [job for job in self._queue if job.future is not future]

    def _warm_loop(self) -> None:
        warm_only.set(True)
        while not self._is_closed:
            self._serve(self._wait_for_warm_batch())

    def _wait_for_warm_batch(self) -> list[_Job]:
        """Takes the next batch once it is full, or once its oldest request has waited long enough."""
        with self._lock:
            while not self._is_closed:
                jobs = self._next_batch(is_cold=False)
                if not jobs:
                    self._warm_work.wait()
                    continue
                is_full = not jobs[0].rows or sum(job.rows for job in jobs) >= self._max_rows
                seconds_left = jobs[0].arrived + self._max_wait_seconds - time.monotonic()
                if is_full or seconds_left <= 0:
                    return self._take(jobs)
                self._warm_work.wait(seconds_left)
            return []

    def _cold_loop(self) -> None:
        while not self._is_closed:
            self._compile_next()
            with self._lock:  # the new plan may serve the others too
                for job in self._queue:
                    job.is_cold = False
                self._warm_work.notify()

    def _compile_next(self) -> None:
        with self._lock:
            self._cold_work.wait_for(lambda: self._next_batch(is_cold=True) or self._to_precompile or self._is_closed)
            jobs = self._take(self._next_batch(is_cold=True))
            feed, self._to_precompile = self._to_precompile, None
        if jobs:
            self._serve(jobs)
        elif feed:
            with contextlib.suppress(Exception):  # its requests have been run one by one, and told of any fault
                if self._can_join(feed):
                    self._run(feed, lambda: not self._is_closed)

    def _next_batch(self, is_cold: bool) -> list[_Job]:
        """The oldest request, so that none starves, with those that can join it."""
        waiting = [job for job in self._queue if job.is_cold == is_cold]
        if not waiting or not waiting[0].rows:
            return waiting[:1]
        oldest, *others = waiting
        jobs, room = [oldest], self._max_rows - oldest.rows
        for job in others:
            if 0 < job.rows <= room and job.row_types == oldest.row_types:
                jobs.append(job)
                room -= job.rows
        return jobs

    def _take(self, jobs: list[_Job]) -> list[_Job]:
        self._queue = [job for job in self._queue if job not in jobs]
        return jobs

    def _serve(self, jobs: list[_Job]) -> None:
        """Answers the requests that have a plan, and queues the others for the cold thread."""
        if cold := self._answer_or_split(jobs):
            with self._lock:
                for job in cold:
                    if not job.future.cancelled():
                        job.is_cold = True
                        bisect.insort(self._queue, job, key=lambda job: job.arrived)
                self._cold_work.notify()

    def _answer_or_split(self, jobs: list[_Job]) -> list[_Job]:
        """Answers the requests, and returns those that have no plan even alone.

        A batch that fails is halved until the request at fault is alone: a bad index shows only on the device. So is
        one without a plan, since its parts may have one.
        """
        jobs = [job for job in jobs if not job.future.cancelled()]
        lacks_plan = False
        try:
            if not jobs or self._answer_in_one_call(jobs):
                return []
        except Cold:
            if len(jobs) == 1:
                return jobs
            lacks_plan = True
        except Exception as error:
            if len(jobs) == 1:
                with contextlib.suppress(InvalidStateError):  # it was cancelled while it ran
                    jobs[0].future.set_exception(error)
                return []
        half = len(jobs) // 2
        cold = self._answer_or_split(jobs[:half]) + self._answer_or_split(jobs[half:])
        if lacks_plan and not cold:
            with self._lock:
                self._to_precompile = _joined(jobs)
                self._cold_work.notify()
        return cold

    def _answer_in_one_call(self, jobs: list[_Job]) -> bool:
        """False if the requests must run apart."""
        began, is_batch = time.monotonic(), len(jobs) > 1
        feed = _joined(jobs) if is_batch else jobs[0].feed
        if is_batch and not self._can_join(feed):
            return False
        results = self._run(feed, lambda: not all(job.future.cancelled() for job in jobs))
        self._on_call(len(jobs), time.monotonic() - began)
        cuts = list(accumulate(job.rows for job in jobs[:-1]))
        parts = {name: np.split(x, cuts) if is_batch else [x] for name, x in zip(self._outputs, results, strict=True)}
        for number, job in enumerate(jobs):
            with contextlib.suppress(InvalidStateError):
                job.future.set_result({name: parts[name][number] for name in parts})
        return True

    def _run(self, feed: _Tensors, wanted: Callable[[], bool]) -> list[Data]:
        token = is_wanted.set(wanted)
        try:
            return self._session.run(self._outputs, feed)
        finally:
            is_wanted.reset(token)

    def _can_join(self, feed: _Tensors) -> bool:
        """Whether the rows are independent: one client's answer must not depend on another's data."""
        if coupling := self._independence.coupling(feed, feed.keys()):
            self._stop_batching(coupling.cause)
        return coupling is None

    def _stop_batching(self, why: str) -> None:
        if self._max_rows > 1:
            warnings.warn(f"Requests for the model {self._name!r} will not be batched: {why}.", stacklevel=2)
            self._max_rows = 1


def _joined(jobs: list[_Job]) -> _Tensors:
    return {name: np.concatenate([job.feed[name] for job in jobs]) for name in jobs[0].feed}
