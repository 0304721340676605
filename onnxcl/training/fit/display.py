"""The progress of `fit`, on stderr. It shows only what the host already knows, so it never holds the device up."""

from __future__ import annotations

import shutil
import sys
import time
from collections.abc import Mapping
from numbers import Real
from typing import Any

from onnxcl.errors import InputError, harmless, one_line

_BAR = 20  # characters
_REDRAW, _LOG = 0.2, 30.0  # seconds between updates of a terminal, and of anything else


def say(text: str, end: str = "\n") -> None:
    if sys.stderr is not None:
        print("\r".join(map(harmless, text.split("\r"))), end=end, file=sys.stderr, flush=True)


def describe(logs: Mapping[str, Any]) -> str:
    return "  ".join(f"{one_line(name)} {value:.4g}" for name, value in logs.items() if isinstance(value, Real))


class Display:
    """`verbose` is 0 for silence, 2 for a line an epoch, and 1 or "auto" for a bar as well."""

    def __init__(self, verbose: int | str, epochs: int, steps: int | None) -> None:
        if verbose not in ("auto", 0, 1, 2):
            raise InputError(f'verbose must be 0, 1, 2 or "auto", not {verbose!r}.')
        self._verbose, self._epochs, self._steps = verbose, epochs, steps
        self._redraws = sys.stderr is not None and (sys.stderr.isatty() or "ipykernel" in sys.modules)
        self._width = 0  # of the line that is to be overwritten
        self.begin(0)

    def begin(self, epoch: int) -> None:
        self._title = f"Epoch {epoch + 1:{len(str(self._epochs))}}/{self._epochs}"
        self._total, self._count, self._since = 0.0, 0, 0.0
        self._due = time.monotonic() + (0 if self._redraws else _LOG)

    def advance(self, step: int, loss: float) -> None:
        """`step` steps of the epoch have been started, and a recent one had this loss."""
        now = time.monotonic()
        if not self._count:
            self._since = now  # the first step may have waited for the compiler
        self._total, self._count = self._total + loss, self._count + 1
        if now < self._due or self._verbose in (0, 2):
            return
        self._due = now + (_REDRAW if self._redraws else _LOG)
        pace = (now - self._since) / max(self._count - 1, 1)
        place, left = f"step {step}", ""
        if self._steps:
            filled = min(_BAR * step // self._steps, _BAR)
            place = f"[{'=' * filled:{_BAR}}] {step}/{self._steps}"
            left = f"  {_duration(pace * max(self._steps - step, 0))} left"
        timing = f"{left}  {pace * 1e3:.3g} ms/step" if pace < 1 else f"{left}  {pace:.1f} s/step"
        line = f"{self._title} {place}  loss {self._total / self._count:.4g}{timing * (self._count > 1)}"
        if self._redraws:
            line = line[: shutil.get_terminal_size((120, 24)).columns - 1]
            say(f"\r{line:{self._width}}", end="")
            self._width = len(line)
        else:
            say(line)

    def end(self, steps: int, seconds: float, logs: Mapping[str, Any]) -> None:
        self._steps = self._steps or steps
        self.note(f"{self._title}  {_duration(seconds)}  {describe(logs)}")

    def note(self, text: str) -> None:
        self.clear()
        if self._verbose:
            say(text)

    def clear(self) -> None:
        if self._width:
            say(f"\r{'':{self._width}}\r", end="")
            self._width = 0


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 60 else f"{int(seconds // 60)} min {int(seconds % 60):02} s"
