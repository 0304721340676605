"""The tiles that were measured to be fastest on a device, as JSON: what its owner measured, and what we did."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from onnxcl.errors import InputError
from onnxcl.graph.tiles import Problem, Tile
from onnxcl.runtime.opencl.device import Device
from onnxcl.storage.cache import cache_directory
from onnxcl.storage.writing import write_file

_FORMAT = {"format": "onnxcl tuning", "version": 1}
_STORED_NAMES = {"split_k": "slices"}  # of a tile's fields, where they differ


def load_tiles(device: Device, portable: bool = False) -> dict[Problem, Tile]:
    """A tile that the device cannot run is passed over where tiles are chosen."""
    return read_tiles(None if portable else device._traits.tuned) | read_tiles(_path(device))


def read_tiles(path: Path | None) -> dict[Problem, Tile]:
    """A damaged file counts as none."""
    if path is None:
        return {}
    try:
        file = json.loads(path.read_bytes())
        if any(file[key] != value for key, value in _FORMAT.items()):
            return {}
        tiles = {Problem(**result["problem"]): _tile_from(result["tile"]) for result in file["results"]}
    except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError):
        return {}
    return {problem: tile for problem, tile in tiles.items() if _is_well_typed(problem) and _is_well_typed(tile)}


def store_tiles(device: Device, tiles: Mapping[Problem, Tile]) -> Path:
    """Add to what is stored for the device."""
    path, merged = _path(device), read_tiles(_path(device)) | dict(tiles)
    results = [{"problem": problem._asdict(), "tile": _stored(tile)} for problem, tile in sorted(merged.items())]
    content = json.dumps({**_FORMAT, "device": device.name, "results": results}).encode()
    try:
        write_file(path, content, make_folder=True)
    except InputError as error:
        raise InputError(f"{error} ONNXCL_CACHE_DIR moves the cache.") from None
    return path


def _stored(tile: Tile) -> dict[str, Any]:
    return {_STORED_NAMES.get(name, name): value for name, value in tile._asdict().items()}


def _tile_from(stored: Mapping[str, Any]) -> Tile:
    names = {theirs: ours for ours, theirs in _STORED_NAMES.items()}
    return Tile(**{names.get(name, name): value for name, value in stored.items()})


def _is_well_typed(record: Problem | Tile) -> bool:
    """16.0 equals 16, but would be written into a kernel differently."""
    return all(type(x) is type(record._field_defaults.get(name, 0)) for name, x in record._asdict().items())


def _path(device: Device) -> Path:
    name = hashlib.sha256(f"{device.platform}/{device.name}".encode()).hexdigest()[:16]
    return cache_directory() / "tuning" / f"{name}.json"
