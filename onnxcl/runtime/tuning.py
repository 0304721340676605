"""The tiles that were measured to be fastest on a device, as JSON in the cache folder."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

from onnxcl.errors import InputError
from onnxcl.plan.tiles import Problem, Tile
from onnxcl.runtime.cache import cache_directory, write_atomically
from onnxcl.runtime.device import Device

_FORMAT = {"format": "onnxcl tuning", "version": 1}


def load_tiles(device: Device) -> dict[Problem, Tile]:
    """A damaged file counts as none. A tile that the device cannot run is passed over where tiles are chosen."""
    try:
        file = json.loads(_path(device).read_bytes())
        if any(file[key] != value for key, value in _FORMAT.items()):
            return {}
        return {Problem(**result["problem"]): Tile(**result["tile"]) for result in file["results"]}
    except (OSError, ValueError, TypeError, KeyError):
        return {}


def store_tiles(device: Device, tiles: Mapping[Problem, Tile]) -> Path:
    """Add to what is stored for the device."""
    path, merged = _path(device), load_tiles(device) | dict(tiles)
    results = [{"problem": problem._asdict(), "tile": tile._asdict()} for problem, tile in sorted(merged.items())]
    try:
        write_atomically(path, json.dumps({**_FORMAT, "device": device.name, "results": results}).encode())
    except OSError as error:
        advice = "Set ONNXCL_CACHE_DIR to a folder that can."
        raise InputError(f"{path} cannot be written: {error.strerror}. {advice}") from None
    return path


def _path(device: Device) -> Path:
    name = hashlib.sha256(f"{device.platform}/{device.name}".encode()).hexdigest()[:16]
    return cache_directory() / "tuning" / f"{name}.json"
