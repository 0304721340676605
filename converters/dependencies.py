"""What an export depended on besides its source: the modules that were loaded, and what their code read."""

from __future__ import annotations

import ast
import contextlib
import hashlib
import os
import site
import sys
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

_NO_DATA = ("/proc/", "/sys/", "/dev/")
_LONGEST_PATH = 255
_GENERATED = "__autograph_generated_file"  # TensorFlow's rewriting of a function, deleted when the process ends
_watching: list[Dependencies] = []


@dataclass
class Dependencies:
    files: dict[str, str | None] = field(default_factory=dict)  # the state of each, or None if it was absent
    variables: dict[str, str | None] = field(default_factory=dict)  # of the environment: a digest of each value

    def hold(self) -> bool:
        """Whether all are as they were."""
        return all(_file_state(path) == state for path, state in self.files.items()) and all(
            _digest(os.environ.get(name)) == state for name, state in self.variables.items()
        )


@contextlib.contextmanager
def watching() -> Iterator[Dependencies]:
    """The result is complete once the block has ended."""
    _install_hook()
    found, began, environment, plain = Dependencies(), time.time(), dict(os.environ), type(os.environ)

    class Watched(plain):  # type: ignore[valid-type, misc]
        def __getitem__(self, name: str) -> Any:
            if not _is_library(_caller()):
                found.variables[name] = _digest(environment.get(name))
            return super().__getitem__(name)

    os.environ.__class__ = Watched
    _watching.append(found)
    try:
        yield found
    finally:
        _watching.remove(found)
        os.environ.__class__ = plain
    for module in list(sys.modules.values()):
        if isinstance(path := getattr(module, "__dict__", {}).get("__file__"), str) and Path(path).is_file():
            is_steady = Path(path).stat().st_mtime < began or Path(path).stat().st_mtime > time.time()
            found.files[path] = _file_state(path) if is_steady else "edited during the export"
    for path in _named_files(found.files):
        found.files.setdefault(path, _file_state(path))
    for path, state in list(found.files.items()):
        is_gone = state is not None and not Path(path).exists()
        if is_gone or Path(path).name.startswith(_GENERATED):  # either way it was temporary
            del found.files[path]


def _named_files(files: Iterable[str]) -> set[str]:
    """What each text in the user's code would name as a path. Native code, such as h5py's, opens files unseen."""
    modules = {getattr(module, "__dict__", {}).get("__file__"): module for module in list(sys.modules.values())}
    paths = set()
    for file in (Path(path) for path in files if path.endswith(".py") and not _is_library(path)):
        variables = getattr(modules.get(str(file)), "__dict__", {})
        if variables.get("__name__", "").partition(".")[0] == "onnxcl":
            continue
        with contextlib.suppress(OSError, SyntaxError, ValueError):
            values = [node.value for node in ast.walk(ast.parse(file.read_bytes())) if isinstance(node, ast.Constant)]
            texts = {str(x) for x in (*values, *variables.values()) if isinstance(x, str | Path)}
            names = {text for text in texts if text.isprintable() and len(text) <= _LONGEST_PATH}
            paths |= {str(folder / name) for name in names for folder in (Path.cwd(), file.parent)}
    return {path for path in paths if not path.startswith(_NO_DATA) and not path.endswith(".pyc")}


@cache
def _install_hook() -> None:
    sys.addaudithook(_note_opening)  # which cannot be undone


def _note_opening(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and _watching and not isinstance(arguments[0], int):
        path = str(Path(os.fsdecode(arguments[0])).absolute())
        is_read = not arguments[2] & (os.O_WRONLY | os.O_CREAT)
        if is_read and not path.endswith(".pyc") and not path.startswith(_NO_DATA):
            for found in (found for found in _watching if path not in found.files):
                found.files[path] = None  # since `_file_state` opens it too
                found.files[path] = _file_state(path)


def _file_state(path: str) -> str | None:
    """Installed packages are large, and nobody edits them through a memory map."""
    try:
        if _is_library(path):
            status = Path(path).stat()
            return f"{status.st_size} {status.st_mtime_ns}"
        if not Path(path).is_file():  # reading would use up a pipe
            return None
        with Path(path).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except (OSError, ValueError):
        return None


def _caller() -> str:
    """The file of the code that asked `os.environ` for a variable."""
    frame = sys._getframe(2)
    while frame.f_globals.get("__name__") in ("os", "collections.abc") and frame.f_back is not None:
        frame = frame.f_back
    return frame.f_code.co_filename


def _is_library(path: str) -> bool:
    return path.startswith(_library_folders())


@cache
def _library_folders() -> tuple[str, ...]:
    folders = [Path(os.__file__).parent, Path(__file__).parent, *site.getsitepackages(), site.getusersitepackages()]
    return ("<frozen ", *(f"{folder}{os.sep}" for folder in folders))


def _digest(value: str | None) -> str | None:
    """A variable may hold a secret."""
    return None if value is None else hashlib.sha256(os.fsencode(value)).hexdigest()
