"""One cell in a process of its own, so that a crash, a hang or a leak ends with it."""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from dataclasses import replace
from typing import IO

from onnxcl.bench.catalogue import job_of
from onnxcl.bench.matrix.file import Cell
from onnxcl.bench.results import Case, parse_results
from onnxcl.bench.suite import Settings, run_suite
from onnxcl.converters.settings import current_settings, exporting_with

_COMMAND = (sys.executable, "-P", "-m", "onnxcl.bench.matrix.cell")


def run_cell(cell: Cell) -> tuple[Case, dict[str, str]]:
    """Its case, which holds the failure if there was one, and the versions of the libraries that it used."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(str(folder) for folder in sys.path if folder)}
    with tempfile.TemporaryFile() as reply, tempfile.TemporaryFile() as log:
        # In a session of its own, it can be killed with the helpers that compile for it, and Ctrl-C reaches only us.
        with subprocess.Popen(
            _COMMAND,
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=reply,
            stderr=log,
            env=environment,
            start_new_session=True,
        ) as child:
            try:
                assert child.stdin is not None
                with contextlib.suppress(BrokenPipeError):
                    child.stdin.write(pickle.dumps((cell, current_settings())))
                fate = _ending(child.wait(cell.time_limit))
            except subprocess.TimeoutExpired:
                fate = f"passed the time_limit of {cell.time_limit:g} s"
            finally:
                if child.returncode != 0:
                    _kill(child.pid)
        try:
            reply.seek(0)
            results = parse_results(reply.read())  # whole results count, whatever a driver did on the way out
        except ValueError:
            failure = f"Its process {fate}.{_last_words(log)}"
            return Case(
                cell.model, cell.batch, cell.precision, failure=failure, job=job_of(cell.model), off=cell.off
            ), {}
    return replace(results.cases[0], model=cell.model), dict(results.versions)


def _ending(status: int) -> str:
    return (
        f"was ended by signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"ended with status {status}"
    )


def _last_words(log: IO[bytes]) -> str:
    log.seek(max(0, log.seek(0, os.SEEK_END) - 300))
    return "".join(f" Its last words: {line}" for line in log.read().decode(errors="replace").strip().splitlines()[-1:])


def _kill(leader: int) -> None:
    with contextlib.suppress(OSError):
        if hasattr(os, "killpg"):
            os.killpg(leader, signal.SIGKILL)
        else:
            os.kill(leader, signal.SIGTERM)


def _die_with_parent() -> None:
    """The pipe closes however the parent ends. An orphan would disturb the timings of the run that resumes."""
    os.read(0, 1)
    _kill(os.getpid())


def _serve() -> None:
    cell, conversion = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_die_with_parent, daemon=True).start()
    with os.fdopen(os.dup(1), "wb") as reply, exporting_with(conversion):
        os.dup2(2, 1)  # drivers and peers print too
        settings = Settings(
            [cell.source], [cell.batch], [cell.precision], cell.peers, cell.threads, cell.seconds, [cell.off]
        )
        [results] = run_suite(settings, cell.device)
        reply.write(results.to_json().encode())


if __name__ == "__main__":
    _serve()
