"""A Keras file of any age, opened: the description of its model, and the HDF5 group of its weights."""

import contextlib
import json
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import h5py

from onnxcl.converters.formats import SavedSource

Config = dict[str, Any]

_ONLY_WEIGHTS = "it holds no model, perhaps only weights. Save the whole model with model.save()."
DAMAGED = "it is damaged, or was cut short. Copy it again, or save it again with model.save()."


class Unloadable(Exception):
    """Why a file does not load, and what to do. The text follows "Cannot load 'name':"."""


@dataclass(frozen=True)
class KerasFile:
    config: Config
    weights: Any  # None for an archive that keeps them otherwise
    version: str  # of the Keras that wrote it
    is_archive: bool

    @property
    def is_from_keras2(self) -> bool:
        return self.version.startswith("2.")


@contextlib.contextmanager
def opened(source: SavedSource) -> Iterator[KerasFile]:
    with contextlib.ExitStack() as closing:
        try:
            file = (_open_archive if source.format == "keras" else _open_hdf5)(source, closing)
        except (OSError, KeyError, ValueError, AttributeError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
            raise Unloadable(DAMAGED) from error
        if file.version.startswith(("0.", "1.")):
            raise Unloadable(
                f"it is from Keras {file.version}, and onnxcl reads the files of Keras 2 and 3.\n"
                "Load it in Keras 2.2, and save it again."
            )
        yield file


def _open_archive(source: SavedSource, closing: contextlib.ExitStack) -> KerasFile:
    archive = closing.enter_context(zipfile.ZipFile(source.path))
    if "config.json" not in archive.namelist():
        raise Unloadable("it is a zip archive without a Keras model. If you zipped a model, unpack it.")
    version = str(json.loads(archive.read("metadata.json")).get("keras_version"))
    weights = None
    if version.startswith("2."):
        weights = closing.enter_context(h5py.File(closing.enter_context(archive.open("model.weights.h5")), "r"))
        _refuse_other_files(weights)
    return KerasFile(json.loads(archive.read("config.json")), weights, version, is_archive=True)


def _open_hdf5(source: SavedSource, closing: contextlib.ExitStack) -> KerasFile:
    file = closing.enter_context(h5py.File(source.path, "r"))
    if "model_config" not in file.attrs:
        raise Unloadable(_ONLY_WEIGHTS)
    _refuse_other_files(file)
    description = text(file.attrs["model_config"])
    version = text(file.attrs.get("keras_version", "2.0" if '"batch_input_shape"' in description else "3.0"))
    return KerasFile(json.loads(description), file["model_weights"], version, is_archive=False)


def text(attribute: Any) -> str:
    return attribute.decode() if isinstance(attribute, bytes) else str(attribute)


def _refuse_other_files(group: Any) -> None:
    """HDF5 can take an array from any file on the machine, whose content would end up in the export."""
    waiting, seen = [group], {group}
    while waiting:
        group = waiting.pop()
        for name in group:
            item = group[name] if isinstance(group.get(name, getlink=True), h5py.HardLink) else None
            if item is None or (isinstance(item, h5py.Dataset) and (item.external or item.is_virtual)):
                raise Unloadable(f"its entry '{name}' is kept elsewhere. Save it again with model.save().")
            if isinstance(item, h5py.Group) and item not in seen:
                waiting.append(item)
                seen.add(item)


def entries(item: Any) -> Iterator[Config]:
    """Every description of an object, such as a layer or an initializer, at any depth."""
    if isinstance(item, dict) and "class_name" in item and "config" in item:
        yield item
    if isinstance(item, dict | list):
        for part in item.values() if isinstance(item, dict) else item:
            yield from entries(part)


def unsafe(what: str) -> Unloadable:
    return Unloadable(
        f"{what}, which safe mode does not allow.\nIf you trust the file, pass safe_mode=False (--unsafe)."
    )
