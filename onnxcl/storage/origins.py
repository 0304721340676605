"""Where the models in the cache came from, so that nothing of a model stays there once it has been deleted.

An entry that holds a part of a model has an owner: a digest of that model. It is kept while a claim names the owner.
"""

import contextlib
import json
import platform
import time
from collections.abc import Iterable
from pathlib import Path

from onnxcl.storage import cache

_UNUSED = 7 * 24 * 3600  # seconds after which a claim ends, if there is no file to look for
_swept: set[Path] = set()  # the caches that this process has swept once


def claim_for_files(owner: str, first: Path, others: Iterable[Path] = ()) -> None:
    """Until one of the files goes or changes. This ends the claim of whatever model `first` held before."""
    with contextlib.suppress(OSError):
        files = {str(file.resolve()): _stamp(file) for file in (first, *others)}
        record = json.dumps({"host": platform.node(), "owner": owner, "files": files}).encode()
        if cache.load("origins", key := f"{platform.node()} {first.resolve()}") != record:
            cache.store("origins", key, record)
            sweep_again()


def claim_for_a_week(owner: str) -> None:
    """For a model that has no file."""
    if cache.load("leases", "", owner) is None:
        cache.store("leases", "", b"", owner)


def sweep_again() -> None:
    """For when an entry may have lost its claim, or has been written by a session that outlives its model's file."""
    _swept.discard(cache.cache_directory())


def sweep() -> None:
    """Delete the entries that nobody claims. This is quick where no claim has ended since the last time."""
    # An export in the cache is itself the origin of plans, so one deletion can lead to another.
    while _end_claims() or cache.cache_directory() not in _swept:
        _swept.add(cache.cache_directory())
        # Entries are listed first, since another process writes its claim before them.
        entries = [entry for kind in cache.OWNED_KINDS for entry in cache.entries(kind)]
        claimed = {_owner(entry) for entry in cache.entries("origins")}
        claimed |= {entry.owner for entry in cache.entries("leases") if not _has_expired(entry)}
        for entry in (*entries, *cache.entries("leases")):
            if entry.owner not in claimed:
                entry.delete()


def _end_claims() -> bool:
    ended = [entry.delete() for entry in cache.entries("origins") if _owner(entry) is None]
    return any(ended)


def _owner(claim: cache.Entry) -> str | None:
    """None if the claim has ended."""
    try:
        record = json.loads(claim.read())
        if record["host"] != platform.node():  # another machine or container, with files of its own
            holds = not _has_expired(claim)
        else:
            holds = all(_stamp(Path(file)) == stamp for file, stamp in record["files"].items())
        return cache.short(record["owner"]) if holds else None
    except (OSError, ValueError, TypeError, KeyError, AttributeError):
        return None


def _has_expired(claim: cache.Entry) -> bool:
    return claim.used < time.time() - _UNUSED


def _stamp(file: Path) -> list[int]:
    status = file.stat()
    return [status.st_size, status.st_mtime_ns]
