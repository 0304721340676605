"""One file that holds JSON and named blocks of bytes, each with a checksum. Saved models and cached weights use it.

    the magic, the version, where the index lies and how long it is, and its SHA-256     `_HEADER`, little-endian
    the blocks, aligned so that a device can use them where they lie
    the index: {"blocks": {name: [offset, size, checksum]}, "contents": anything}

Saved models must load for ever, so a change to any of this, `checksum` included, needs a new version.
"""

import hashlib
import io
import json
import mmap
import operator
import os
import struct
import threading
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias
from weakref import finalize

import numpy as np

from onnxcl.errors import ModelError
from onnxcl.graph.dtypes import Data
from onnxcl.storage.sharing import opener

Blocks: TypeAlias = Iterable[tuple[str, bytes | Data]]
ALIGNMENT = 256  # bytes
_MAGIC, _VERSION = b"\x89onnxcl\n", 1
_HEADER = struct.Struct("<8sQQQ32s")
_ROW = 4096  # bytes that `checksum` adds up
_CHUNK = 2**20  # bytes; a file that is no larger is read at once, and then holds no descriptor


def is_container(source: object) -> bool:
    if isinstance(source, bytes):
        return source.startswith(_MAGIC)
    try:
        if not isinstance(source, str | os.PathLike) or not Path(source).is_file():  # looking would use up a pipe
            return False
        with Path(source).open("rb") as file:
            return file.read(len(_MAGIC)) == _MAGIC
    except OSError:
        return False


def write_container(file: BinaryIO, blocks: Blocks, contents: Any) -> None:
    """`contents` is read only after the last block has been drawn."""
    places: dict[str, tuple[int, int, str]] = {}
    file.write(bytes(_HEADER.size))
    for name, block in blocks:
        if name not in places:
            data = np.frombuffer(block, np.uint8)
            file.write(bytes(-file.tell() % ALIGNMENT))
            places[name] = file.tell(), data.size, checksum([data])
            file.write(data.data)
    index, offset = json.dumps({"blocks": places, "contents": contents}).encode(), file.tell()
    file.write(index)
    file.seek(0)
    file.write(_HEADER.pack(_MAGIC, _VERSION, offset, len(index), hashlib.sha256(index).digest()))


class Container:
    """It keeps its file open, so that deleting or replacing that takes nothing away."""

    def __init__(self, source: str | os.PathLike[str] | bytes) -> None:
        self._what = "The data" if isinstance(source, bytes) else repr(os.fspath(source))
        self._lock, self._intact = threading.Lock(), set[str]()
        self._file: BinaryIO = io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb", opener=opener)  # noqa: SIM115
        finalize(self, self._file.close)
        size = self._file.seek(0, os.SEEK_END)
        if size <= _CHUNK:
            with self._file:
                self._file = io.BytesIO(self._read(0, size).data)
        magic, version, offset, length, digest = _HEADER.unpack(self._read(0, _HEADER.size).data)
        if magic == _MAGIC and version > _VERSION:
            raise ModelError(
                f"{self._what} has format version {version}, and this onnxcl reads up to {_VERSION}. "
                "Upgrade onnxcl, or save it again from the ONNX model."
            )
        if (magic, version, offset + length) != (_MAGIC, _VERSION, size):
            raise self.damaged()
        if hashlib.sha256(text := self._read(offset, length).tobytes()).digest() != digest:
            raise self.damaged()
        try:  # whoever wrote a wrong index could also write its checksum
            index = json.loads(text)
            self._blocks: dict[str, tuple[int, int, str]] = {name: tuple(x) for name, x in index["blocks"].items()}
            self.contents: Any = index["contents"]
            spans = sorted(
                (operator.index(start), operator.index(length)) for start, length, _ in self._blocks.values()
            )
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            raise self.damaged() from None
        end = _HEADER.size
        for start, length in (*spans, (offset, 0)):
            if start < end or length < 0:
                raise self.damaged()
            end = start + length

    def read(self, name: str) -> Data:
        """A copy of a block, which is aligned."""
        if name not in self._blocks:
            raise self.damaged()
        offset, size, _ = self._blocks[name]
        return self._checked(name, self._read(offset, size))

    def view(self, name: str) -> Data:
        """A block without a copy. Only for files that nobody writes in place, since a view would change with them."""
        if isinstance(self._file, io.BytesIO):
            return self.read(name)
        offset, size, _ = self._blocks[name]
        data = self._mapped[offset : offset + size]
        if name not in self._intact:
            self._checked(name, data)
            self._intact.add(name)
        return data

    def verify(self) -> None:
        for offset, size, expected in self._blocks.values():
            chunks = (self._read(offset + start, min(_CHUNK, size - start)) for start in range(0, size, _CHUNK))
            if checksum(chunks) != expected:
                raise self.damaged()

    @cached_property
    def _mapped(self) -> Data:
        return np.frombuffer(mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_COPY), np.uint8)

    def _read(self, offset: int, size: int) -> Data:
        data = aligned_bytes(size)
        with self._lock:
            self._file.seek(offset)
            if self._file.readinto(data.data) != size:  # type: ignore[attr-defined]
                raise self.damaged()
        return data

    def _checked(self, name: str, data: Data) -> Data:
        if checksum([data]) != self._blocks[name][2]:
            raise self.damaged()
        return data

    def damaged(self) -> ModelError:
        return ModelError(
            f"{self._what} is damaged, cut short, or was overwritten while in use. "
            "Copy it again, or make it again with `onnxcl compile`."
        )


def checksum(chunks: Iterable[Data]) -> str:
    """SHA-256 over the sums of the rows and the columns of 64-bit words.

    It finds damage at the speed of memory, but not forgery. All chunks but the last hold whole rows.
    """
    digest, columns = hashlib.sha256(), np.zeros(_ROW // 8, "<u8")
    for data in (chunk[start : start + _CHUNK] for chunk in chunks for start in range(0, chunk.size, _CHUNK)):
        whole = data.size - data.size % _ROW
        words = data[:whole].view("<u8").reshape(-1, _ROW // 8)
        columns += words.sum(axis=0)
        digest.update(words.sum(axis=1).astype("<u8").data)
        digest.update(data[whole:].data)
    digest.update(columns.data)
    return digest.hexdigest()


def mapping_of(data: Data) -> mmap.mmap | None:
    """The file that an array is a view of, if it is one."""
    base: Any = data
    while isinstance(base, np.ndarray):
        base = base.base
    return base.obj if isinstance(base, memoryview) and isinstance(base.obj, mmap.mmap) else None


def evict(data: Data) -> None:
    """If it is a view of a container, that file's pages leave this process's memory, until they are read again."""
    if (mapping := mapping_of(data)) is not None and hasattr(mmap, "MADV_DONTNEED"):
        mapping.madvise(mmap.MADV_DONTNEED)


def aligned_bytes(size: int) -> Data:
    room = np.empty(size + ALIGNMENT, np.uint8)
    start = -room.ctypes.data % ALIGNMENT
    return room[start : start + size]
