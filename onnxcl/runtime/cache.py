"""The cache on disk. Whatever is wrong with it costs time, and nothing else."""

from __future__ import annotations

import contextlib
import hashlib
import os
import uuid
from pathlib import Path

import platformdirs

_HEADER = b"onnxcl cache 1\n"


def cache_directory() -> Path:
    return Path(os.environ.get("ONNXCL_CACHE_DIR") or platformdirs.user_cache_dir("onnxcl", appauthor=False))


def load(kind: str, key: str) -> bytes | None:
    """What was stored under `key`. A damaged binary can crash a driver, so each entry carries a checksum."""
    try:
        entry = _path(kind, key).read_bytes()
    except OSError:
        return None
    contents = entry[len(_HEADER) + 32 :]
    return contents if entry.startswith(_seal(key, contents)) else None


def store(kind: str, key: str, contents: bytes) -> None:
    with contextlib.suppress(OSError):
        write_atomically(_path(kind, key), _seal(key, contents) + contents)


def write_atomically(path: Path, contents: bytes) -> None:
    """Readers see the whole file or none of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{uuid.uuid4().hex}.part")
    try:
        draft.write_bytes(contents)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _path(kind: str, key: str) -> Path:
    return cache_directory() / kind / hashlib.sha256(key.encode()).hexdigest()


def _seal(key: str, contents: bytes) -> bytes:
    return _HEADER + hashlib.sha256(key.encode() + contents).digest()
