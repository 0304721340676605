"""Matching files with a model's inputs."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeAlias

from onnxcl.data.images import Crop, ImageFormat, image_format, image_sizes, list_images
from onnxcl.data.preprocessing_hints import PreprocessingHints
from onnxcl.data.tensor_files import TENSOR_SUFFIXES, read_tensors
from onnxcl.engine.feeds import Port, check_names, random_feed
from onnxcl.errors import InputError, abridged, check_the_path
from onnxcl.graph.dtypes import Data
from onnxcl.importer.model import Model

_Given: TypeAlias = Data | list[Path]  # an array, or image files


class Images(NamedTuple):
    paths: list[Path]
    format: ImageFormat


class Batch(NamedTuple):
    feed: dict[str, Data]
    paths: list[Path]  # of its images
    size: int  # its images, with those that fill up a batch of a fixed size


@dataclass
class Inputs:
    arrays: dict[str, Data] = field(default_factory=dict)
    images: dict[str, Images] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)  # what was done to the files, or made up

    def batches(self) -> Iterator[Batch]:
        """The feeds, which are read as they are needed. Arrays go into every one."""
        if not self.images:
            yield Batch(self.arrays, [], 1)
            return
        first = next(iter(self.images.values()))
        size = min(images.format.batch for images in self.images.values())
        for start in range(0, len(first.paths), size):
            feed = {name: x.format.read(x.paths[start : start + size]) for name, x in self.images.items()}
            yield Batch(self.arrays | feed, first.paths[start : start + size], size)


def read_inputs(
    model: Model,
    sources: Sequence[str],
    shapes: Mapping[str, Sequence[int]],
    preprocess: str | None = None,
    crop: Crop = None,
    path: Path | None = None,
) -> Inputs:
    """Each source is FILE or NAME=FILE. With none, the inputs are seeded random data.

    A file without a name goes to the input that it names itself, or else to the next one that is free. `path` is the
    model's, beside which its preprocessing may be written.
    """
    ports = {value.name: Port(value) for value in model.proto.graph.input}
    check_names(shapes, ports, "input")
    for name, shape in shapes.items():
        ports[name].check_shape(tuple(shape))
    inputs = Inputs()
    for name, given in _assign(model, sources, list(ports), inputs.notices).items():
        if isinstance(given, list):
            image_sizes(ports[name], shapes.get(name))  # an input that takes no image has no preprocessing to ask for
            chosen, why = PreprocessingHints.of(model, path).choose(ports[name], preprocess)
            form = image_format(ports[name], chosen, shapes.get(name), crop)
            inputs.images[name] = Images(given, form)
            inputs.notices.append(f"Images for {name!r}: {form}, {why}.")
        elif tuple(shapes.get(name, given.shape)) != given.shape:
            raise InputError(f"The file for {name!r} has shape {given.shape}, not {shapes[name]}. Leave out --shape.")
        else:
            inputs.arrays[name] = given
    if (preprocess or crop) and not inputs.images:
        option = "--preprocess" if preprocess else "--crop"
        raise InputError(f"{option} applies to image files, and none was given. Pass one with -i, or leave it out.")
    if len({len(images.paths) for images in inputs.images.values()}) > 1:
        raise InputError("The inputs were given different numbers of images. Give each as many as the others.")
    if not sources and model.inputs:
        inputs.arrays = random_feed(model.inputs, shapes)
        listed = ", ".join(f"{name!r} {x.shape}" for name, x in inputs.arrays.items())
        inputs.notices.append(f"No input was given, so using seeded random data: {listed}.")
    return inputs


def _assign(model: Model, sources: Sequence[str], names: list[str], notices: list[str]) -> dict[str, _Given]:
    pairs = [pair for source in sources for pair in _read(*_split(source, names), names, notices)]
    named = {name for name, _ in pairs}
    free = (value.name for value in model.inputs if value.name not in named)
    assigned: dict[str, _Given] = {}
    for wanted, given in pairs:
        name = wanted or next(free, None)
        if name is None and len(model.inputs) == 1:  # further images join those of a model's only input
            name = model.inputs[0].name
        if name is None:
            listed = ", ".join(repr(value.name) for value in model.inputs) or "none"
            raise InputError(f"There are more files than inputs. Give one file for each of: {listed}.")
        earlier = assigned.get(name)
        if isinstance(earlier, list) and isinstance(given, list):
            earlier.extend(given)
        elif earlier is None:
            assigned[name] = given
        else:
            raise InputError(f"Input {name!r} was given twice. Give it one array, or any number of images.")
    return assigned


def _split(source: str, names: list[str]) -> tuple[str | None, Path]:
    """The name and the path in FILE or NAME=FILE. Both may contain "=", so what exists decides."""
    if not _exists(source):
        splits = [(source[:at], source[at + 1 :]) for at, c in enumerate(source) if c == "="]
        splits = [(name, path) for name, path in splits if name in names or _exists(path)]
        if splits:
            name, path = max(splits, key=lambda pair: (pair[0] in names, _exists(pair[1])))
            check_names([name], names, "input")
            return name, _located(path)
    return None, _located(source)


def _exists(path: str) -> bool:
    # Not pathlib, which takes "" for the current folder and raises on a long name. No shell expands "x=~/a.npy".
    return os.path.exists(os.path.expanduser(path))  # noqa: PTH110, PTH111


def _located(path: str) -> Path:
    if not _exists(path):
        raise InputError(f"There is no file '{path}'. {check_the_path()}")
    return Path(os.path.expanduser(path))  # noqa: PTH111


def _read(name: str | None, path: Path, names: list[str], notices: list[str]) -> list[tuple[str | None, _Given]]:
    """What a file or a folder holds, each with the name of its input if that is known."""
    if path.is_dir():
        images, others = list_images(path)
        if others:
            notices.append(f"Skipped what is not an image in '{path}': {abridged([x.name for x in others])}.")
        return [(name, images)]
    if path.suffix.lower() not in TENSOR_SUFFIXES:
        return [(name, [path])]
    arrays = read_tensors(path)
    if len(arrays) == 1:
        ((key, array),) = arrays.items()
        if name is None and key in names:
            name = key
        return [(name, array)]
    if name is not None:
        if name not in arrays:
            raise InputError(f"'{path}' holds {', '.join(map(repr, arrays))}. Name one of them {name!r}.")
        return [(name, arrays[name])]
    if list(arrays) == [f"arr_{n}" for n in range(len(arrays))]:  # as numpy.savez names them, in their order
        return [(None, array) for array in arrays.values()]
    check_names(arrays, names, "input")
    return list(arrays.items())
