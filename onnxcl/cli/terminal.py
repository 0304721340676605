"""Results go to stdout. Notices, warnings and failures go to stderr, as plain text."""

import io
import json
import math
import re
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from onnxcl.errors import Error, harmless, one_line

MISMATCH, FAILURE, INTERRUPTED = 1, 2, 130  # exit statuses


def show(text: object = "") -> None:
    print(harmless(str(text)), flush=True)


def show_json(result: object) -> None:
    """Strict JSON, which has no NaN or infinity: those become the strings "nan", "inf" and "-inf"."""
    print(json.dumps(_finite(result), allow_nan=False), flush=True)


def show_table(rows: Sequence[Sequence[object]]) -> None:
    cells = [[one_line(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        show("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def notify(text: str) -> None:
    print(harmless(text), file=sys.stderr, flush=True)


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[float], None]]:
    """Gives a function that takes the fraction done. Where stderr is no terminal, only the finished bar is printed."""
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), redirect_stdout=False, refresh_per_second=1) as bar:
        task = bar.add_task(label, total=1)
        yield lambda fraction: bar.update(task, completed=fraction, refresh=True)
        bar.update(task, completed=1)


@contextmanager
def reporting(*, debug: bool) -> Iterator[None]:
    """Turn each warning into one line, and a failure into a short message and an exit status."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a narrow code page must not make a name fatal
            stream.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            yield
        except Exception as error:
            if debug:
                notify(traceback.format_exc())
            notify(f"error: {_describe(error)}")
            raise SystemExit(FAILURE) from None


def _describe(error: Exception) -> str:
    if isinstance(error, Error):
        # The library's advice is spelt for Python.
        return re.sub(r'\bfallback="(\w+)"', r"--fallback \1", str(error))
    if isinstance(error, MemoryError):
        return "The computer ran out of memory. Try a smaller input."
    if isinstance(error, OSError):
        return str(error)
    return f"{type(error).__name__}: {error}\nThis is a bug in onnxcl. Run again with --debug, and report the output."


def _show_warning(message: Warning | str, *details: Any, **more: Any) -> None:
    notify(f"warning: {' '.join(str(message).split())}")


def _finite(value: object) -> object:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
