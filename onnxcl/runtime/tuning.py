"""The tiles that were measured to be fastest, as JSON: shipped for some chips, and stored for the user's own."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from importlib import resources
from pathlib import Path

from onnxcl.errors import InputError
from onnxcl.plan.tiles import Problem, Tile
from onnxcl.runtime.cache import cache_directory, write_atomically
from onnxcl.runtime.device import Device

_FORMAT, _VERSION = "onnxcl tuning", 1


def load_tiles(device: Device) -> dict[Problem, Tile]:
    """The user's results override the shipped ones. A tile that the device cannot run is ignored where it is chosen."""
    tiles: dict[Problem, Tile] = {}
    for shipped in sorted(resources.files("onnxcl.kernels").joinpath("tuned").iterdir(), key=lambda entry: entry.name):
        tiles |= _parse(shipped.read_bytes(), device)
    return tiles | _stored(device)


def store_tiles(device: Device, tiles: Mapping[Problem, Tile]) -> Path:
    path = _path(device)
    try:
        write_atomically(path, dump_tiles([device.name], _stored(device) | dict(tiles)).encode())
    except OSError as error:
        raise InputError(
            f"{path} cannot be written: {error.strerror}. Set ONNXCL_CACHE_DIR to a folder that can."
        ) from None
    return path


def dump_tiles(devices: list[str], tiles: Mapping[Problem, Tile]) -> str:
    """`devices` are parts of the names of the devices that the tiles are for."""
    head = {
        "format": _FORMAT,
        "version": _VERSION,
        "devices": devices,
        "problem": Problem._fields,
        "tile": Tile._fields,
    }
    rows = ",\n".join(json.dumps(pair, separators=(",", ":")) for pair in sorted(tiles.items()))
    return f'{json.dumps(head)[:-1]}, "results": [\n{rows}\n]}}\n'


def _stored(device: Device) -> dict[Problem, Tile]:
    try:
        return _parse(_path(device).read_bytes(), device)
    except OSError:
        return {}


def _parse(contents: bytes, device: Device) -> dict[Problem, Tile]:
    try:
        file = json.loads(contents)
        if (file["format"], file["version"]) != (_FORMAT, _VERSION) or not any(
            x in device.name for x in file["devices"]
        ):
            return {}
        return {
            Problem(**dict(zip(file["problem"], problem, strict=True))): Tile(
                **dict(zip(file["tile"], tile, strict=True))
            )
            for problem, tile in file["results"]
        }
    except (ValueError, TypeError, KeyError):
        return {}


def _path(device: Device) -> Path:
    return (
        cache_directory()
        / "tuning"
        / f"{hashlib.sha256(f'{device.platform}/{device.name}'.encode()).hexdigest()[:16]}.json"
    )
