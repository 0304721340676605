"""Running cases in other processes, so that a crash or a hang costs one case and not the run."""

import multiprocessing
import queue
from concurrent.futures import ThreadPoolExecutor

from tests.conformance.cases import FAILED, Result


class Worker:
    """A process that applies `function` to one case at a time. It starts afresh after dying."""

    def __init__(self, function, timeout):
        self._function, self._timeout, self._process = function, timeout, None

    def run(self, case):
        try:
            if self._process is None:
                self._start()
            self._pipe.send(case)
            if self._pipe.poll(self._timeout):
                return self._pipe.recv()
            detail = f"no answer in {self._timeout:g} s"
        except (EOFError, OSError):
            self._process.join(10)
            detail = f"the process died with status {self._process.exitcode}"
        self.stop()
        return Result(FAILED, detail)

    def stop(self):
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._pipe.close()
            self._process = None

    def _start(self):
        context = multiprocessing.get_context("spawn")
        self._pipe, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(self._function, far_end), daemon=True)
        self._process.start()
        far_end.close()
        self._pipe.recv()  # starting up does not count against the first case


def _serve(function, pipe):
    pipe.send(None)
    while True:
        try:
            case = pipe.recv()
        except EOFError:
            return
        pipe.send(function(case))


def run_batches(function, batches, workers, timeout):
    """Yield each case with its result, in order. One process runs the whole of a batch."""
    pool, idle = [Worker(function, timeout) for _ in range(workers)], queue.SimpleQueue()
    for worker in pool:
        idle.put(worker)

    def run_batch(batch):
        worker = idle.get()
        try:
            return [(case, worker.run(case)) for case in batch]
        finally:
            idle.put(worker)

    threads = ThreadPoolExecutor(workers)
    try:
        for results in threads.map(run_batch, batches):
            yield from results
    finally:
        threads.shutdown(cancel_futures=True)
        for worker in pool:
            worker.stop()
