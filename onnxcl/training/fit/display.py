"""The progress of `fit`, on stderr. It shows only what the host already knows, so it never holds the device up."""

import sys
import time
from collections.abc import Mapping
from numbers import Real
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress

from onnxcl.errors import InputError, harmless, one_line

_REDRAW_SECONDS = 0.2
_LOG_SECONDS = 30.0  # between lines of progress, where no bar can be drawn


def say(text: str) -> None:
    if sys.stderr is not None:
        print(harmless(text), file=sys.stderr, flush=True)


def describe(logs: Mapping[str, Any]) -> str:
    return "  ".join(f"{one_line(name)} {value:.4g}" for name, value in logs.items() if isinstance(value, Real))


class Display:
    """`verbose` is 0 for silence, 2 for a line an epoch, and 1 or "auto" for a bar as well."""

    def __init__(self, verbose: int | str, epochs: int, steps: int | None) -> None:
        if verbose not in ("auto", 0, 1, 2):
            raise InputError(f'verbose must be 0, 1, 2 or "auto", not {verbose!r}.')
        self._verbose, self._epochs, self._steps = verbose, epochs, steps
        console = Console(stderr=True, force_jupyter=False)
        self._has_bar = console.is_interactive
        self._bar = Progress(
            "{task.description}",
            BarColumn(20),
            "{task.fields[status]}",
            console=console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._task = self._bar.add_task("", total=steps, status="")

    def begin(self, epoch: int) -> None:
        self._title = f"Epoch {epoch + 1:{len(str(self._epochs))}}/{self._epochs}"
        self._loss_sum, self._count = 0.0, 0
        self._due = time.monotonic() + (0 if self._has_bar else _LOG_SECONDS)

    def advance(self, step: int, loss: float) -> None:
        """`step` steps of the epoch have been started, and a recent one had this loss."""
        now = time.monotonic()
        if not self._count:
            self._since = now  # the first step may have waited for the compiler
        self._loss_sum += loss
        self._count += 1
        if now < self._due or self._verbose in (0, 2):
            return
        self._due = now + (_REDRAW_SECONDS if self._has_bar else _LOG_SECONDS)
        status = self._status(step, now - self._since)
        if self._has_bar:
            self._bar.update(self._task, description=self._title, total=self._steps, completed=step, status=status)
            self._bar.start()
            self._bar.refresh()
        else:
            say(f"{self._title} {status}")

    def end(self, steps: int, seconds: float, logs: Mapping[str, Any]) -> None:
        self._steps = self._steps or steps
        self.note(f"{self._title}  {_duration(seconds)}  {describe(logs)}")

    def note(self, text: str) -> None:
        self.clear()
        if self._verbose:
            say(text)

    def clear(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    def _status(self, step: int, seconds: float) -> str:
        parts = [f"{step}/{self._steps}" if self._steps else f"step {step}", f"loss {self._loss_sum / self._count:.4g}"]
        if self._count > 1:
            pace = seconds / (self._count - 1)
            if self._steps:
                parts.append(f"{_duration(pace * max(self._steps - step, 0))} left")
            parts.append(f"{pace * 1e3:.3g} ms/step" if pace < 1 else f"{pace:.1f} s/step")
        return "  ".join(parts)


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 60 else f"{int(seconds // 60)} min {int(seconds % 60):02} s"
