"""The cache on disk. Whatever is wrong with it costs time, and nothing else.

An entry is written whole under another name, and never changed. A process that has one open keeps it when another
process deletes it, so nothing here needs a lock.
"""

import contextlib
import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import xxhash

from onnxcl.errors import InputError, ModelError
from onnxcl.storage.container import Blocks, Container, write_container
from onnxcl.storage.sharing import DRAFT, delete
from onnxcl.storage.writing import replacing

OWNED_KINDS = ("plans", "weights", "models", "exports")  # these hold parts of models: see origins.py
KINDS = (
    "kernels",
    "programs",
    "probes",
    "calibrations",
    *OWNED_KINDS,
    "digests",
    "origins",
    "leases",
)  # tuning results stay
_HEADER = b"onnxcl cache 1\n"
_ENTRY = re.compile(r"([0-9a-f]{32}-)?[0-9a-f]{32,64}(\.onnx|\.sha256)?|" + DRAFT)  # no other file is ours to delete
_SLACK = 32  # the cache is measured again once this part of its limit has been written
_unmeasured: dict[Path, int] = {}  # bytes that this process has written since then


class Entry(NamedTuple):
    used: float
    size: int
    path: Path

    @property
    def owner(self) -> str:
        return self.path.name.lstrip(".").partition("-")[0]

    def read(self) -> bytes:
        """Unchecked, and without counting as a use."""
        return self.path.read_bytes()[len(_HEADER) + 32 :]

    def delete(self) -> bool:
        try:
            delete(self.path)
        except OSError:
            return False
        return True


def cache_directory() -> Path:
    if chosen := os.environ.get("ONNXCL_CACHE_DIR"):
        return Path(chosen)
    import platformdirs

    return Path(platformdirs.user_cache_dir("onnxcl", appauthor=False))


def size_limit() -> int:
    text = os.environ.get("ONNXCL_CACHE_LIMIT") or "10G"
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMGT]?)B?", text.strip().upper())):
        raise InputError(f"ONNXCL_CACHE_LIMIT must be a size such as 500M or 20G, not {text!r}.")
    return int(float(match[1]) * 1000 ** ["", "K", "M", "G", "T"].index(match[2]))


def load(kind: str, key: str, owner: str = "") -> bytes | None:
    """What was stored under `key`. A damaged binary can crash a driver, so each entry carries a checksum."""
    try:
        entry = _used(entry_path(kind, key, owner)).read_bytes()
    except OSError:
        return None
    contents = entry[len(_HEADER) + 32 :]
    return contents if entry.startswith(_seal(owner + key, contents)) else None


def store(kind: str, key: str, contents: bytes, owner: str = "") -> None:
    with contextlib.suppress(OSError), new_entry(entry_path(kind, key, owner)) as file:
        file.write(_seal(owner + key, contents) + contents)


def load_blocks(kind: str, key: str, owner: str) -> Container | None:
    """Whoever finds a block of it damaged should `discard` it."""
    with contextlib.suppress(OSError, ModelError):
        if (container := Container(_used(entry_path(kind, key, owner)))).contents == owner + key:
            return container
    return None


def store_blocks(kind: str, key: str, blocks: Blocks, owner: str) -> None:
    if load_blocks(kind, key, owner) is None:
        with contextlib.suppress(OSError), new_entry(entry_path(kind, key, owner)) as file:
            write_container(file, blocks, owner + key)


def has_room_for(size: int) -> bool:
    """Whether one entry may be so large. A larger one would push out those that it is of no use without."""
    return size <= size_limit() // 4


def discard(kind: str, key: str, owner: str) -> None:
    with contextlib.suppress(OSError):
        delete(entry_path(kind, key, owner))


def file_digest(path: Path) -> str:
    """A file's SHA-256. That is slow, so it is remembered beside a far quicker hash, which cannot stop a forger.

    The file's times would not do in place of that hash: a write through a memory map need not change them.
    """

    def quick_key() -> str:
        with path.open("rb") as file:
            s = os.fstat(file.fileno())
            quick = hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
        return repr((os.path.realpath(path), s.st_dev, s.st_ino, s.st_mtime_ns, s.st_ctime_ns, quick))

    if known := load("digests", key := quick_key()):
        return known.decode()
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if quick_key() == key:
        store("digests", key, digest.encode())
    return digest


def entries(kind: str) -> list[Entry]:
    found = []
    with contextlib.suppress(OSError), os.scandir(cache_directory() / kind) as folder:
        for file in folder:
            with contextlib.suppress(OSError):
                if _ENTRY.fullmatch(file.name):
                    status = file.stat()
                    found.append(Entry(status.st_mtime, status.st_size, Path(file.path)))
    return found


def trim(size: int) -> None:
    """Delete what was used longest ago, until no more than `size` bytes are left."""
    found = [entry for kind in KINDS for entry in entries(kind)]
    total = sum(entry.size for entry in found)
    for entry in sorted(found, key=lambda entry: entry.used):
        if size and total <= size:
            break
        entry.delete()
        total -= entry.size


def entry_path(kind: str, key: str, owner: str = "") -> Path:
    return cache_directory() / kind / (f"{short(owner)}-{short(key)}" if owner else short(key))


def short(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:32]


@contextlib.contextmanager
def new_entry(path: Path) -> Iterator[BinaryIO]:
    """Only this user can read it, since the model that it comes from may be private."""
    for folder in (cache_directory(), path.parent):
        folder.mkdir(0o700, parents=True, exist_ok=True)
    with replacing(path, 0o600) as file:
        yield file
        size = file.seek(0, os.SEEK_END)
    _count(size)


def _used(path: Path) -> Path:
    with contextlib.suppress(OSError):
        os.utime(path)
    return path


def _count(size: int) -> None:
    folder, limit = cache_directory(), size_limit()
    _unmeasured[folder] = _unmeasured.get(folder, limit) + size
    if _unmeasured[folder] > limit // _SLACK:
        _unmeasured[folder] = 0
        trim(limit - limit // _SLACK)


def _seal(key: str, contents: bytes) -> bytes:
    return _HEADER + hashlib.sha256(key.encode(errors="surrogateescape") + contents).digest()
