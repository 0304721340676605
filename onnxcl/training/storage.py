"""Writing the results of hours of work, so that neither a kill nor a power cut leaves half a file."""

from __future__ import annotations

import contextlib
import glob
import os
from pathlib import Path

from onnxcl.errors import InputError


def prepare(path: Path) -> None:
    """Make the file's folder, and refuse a hopeless destination before the work and not after it."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make the folder '{path.parent}': {error.strerror}. Choose another place.") from error
    if path.is_dir():
        raise InputError(f"Cannot write '{path}': it is a folder. Name a file.")
    if not os.access(path.parent, os.W_OK):
        raise InputError(f"Cannot write '{path}': its folder is read-only. Choose another place.")


def write_durably(path: Path, content: bytes) -> None:
    prepare(path)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        for leftover in path.parent.glob(f".{glob.escape(path.name)}.*.partial"):  # of a process that was killed
            leftover.unlink(missing_ok=True)
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise InputError(f"Cannot write '{path}': {error.strerror}. Make room, or choose another place.") from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
    with contextlib.suppress(OSError):  # Windows and some network drives cannot flush a folder
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
