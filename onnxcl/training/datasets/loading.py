"""Data on disk, made to fit a model: .npz, IDX, and folders of images by class."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx

from onnxcl.data import idx
from onnxcl.data.classes import Classes, Labels
from onnxcl.data.images import Crop
from onnxcl.data.model_file import ModelFile
from onnxcl.data.preprocessing_hints import PreprocessingHints
from onnxcl.data.tensor_files import read_tensors
from onnxcl.engine.feeds import Port
from onnxcl.errors import InputError, check_the_path, listing
from onnxcl.graph.dtypes import Data
from onnxcl.importer.model import Model
from onnxcl.training.batches import map_nest, shuffled, split_point
from onnxcl.training.datasets import pictures
from onnxcl.training.datasets.pixels import Pixels
from onnxcl.training.trainer import Trainer

_HELD_OUT = ("val", "valid", "validation", "dev", "test", "testing", "t10k")  # the best for validation first
_TRAINING = ("train", "training", "")
_X, _Y = ("x", "image", "images", "input", "inputs", "features", "data"), ("y", "label", "labels", "target", "targets")
_NAMES = ("classes", "class_names")

_Pair = tuple[Any, Any]


class _Part(NamedTuple):
    x: Any
    y: Any
    names: list[str] | None  # of the class numbers in y


@dataclass
class Dataset:
    """`x` may stand for an array that is made a batch at a time. `numpy.asarray` makes all of it."""

    x: Any
    y: Any
    validation: tuple[Any, Any] | None = None
    classes: list[str] | None = None
    preprocess: str | None = None  # a mode, or JSON with the size and the crop; None unless x holds pixels
    notices: list[str] = field(default_factory=list)  # what was done to the files


def load_dataset(
    path: str | os.PathLike[str],
    trainer: Trainer,
    *,
    preprocess: str | None = None,
    crop: Crop = None,
    image_size: tuple[int, int] | None = None,
    classes: Labels | None = None,
    validation_data: str | os.PathLike[str] | None = None,
    validation_split: float | None = None,
) -> Dataset:
    """Read data for the trainer's model. `classes` is their names, or a file that has one a line."""
    if validation_data is not None and validation_split:
        raise InputError("Give either validation data or a validation split, not both.")
    reader, path = _Reader(trainer, trainer._origin, preprocess, crop, image_size), Path(path)
    with _reading():
        first, held = reader.read(path, validation_data is None and validation_split is None)
        reader.classes.settle(first.names, first.y, classes, path)
        training = reader.numbered(first, path)
        validation = None if held is None else reader.numbered(held, path)
        if validation_data is not None:
            validation = reader.numbered(reader.read_held_out(Path(validation_data)), Path(validation_data))
    if validation_split:
        training, validation = _split(training, validation_split)
    if (preprocess is not None or crop) and reader.pixels.done is None:
        raise InputError(f"Preprocessing applies to pixels, and '{path}' holds none for this model. Leave it out.")
    return reader.dataset(training, validation)


def load_test_set(
    path: Path,
    model: onnx.ModelProto,
    origin: ModelFile,
    preprocess: str | None,
    crop: Crop,
    size: tuple[int, int] | None,
) -> Dataset:
    """The part that is held out for testing, or else all that there is."""
    reader = _Reader(model, origin, preprocess, crop, size)
    with _reading():
        return reader.dataset(reader.numbered(reader.read_test(path), path), None)


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"'{error.filename}' cannot be read: {error.strerror}. Check the path.") from error


class _Reader:
    def __init__(
        self,
        trainer: Trainer | onnx.ModelProto,
        origin: ModelFile,
        preprocess: str | None,
        crop: Crop,
        size: tuple[int, int] | None,
    ) -> None:
        self._notices: list[str] = []
        self._loss = ""  # of a Keras model
        if isinstance(trainer, Trainer) and (model := trainer.keras_model) is not None:
            if not getattr(model, "inputs", None):
                raise InputError(f"The model '{model.name}' does not declare its inputs. Start it with keras.Input.")
            inputs, outputs = ([_declared(x) for x in tensors] for tensors in (model.inputs, model.outputs))
            loss = getattr(model, "loss", "")
            self._loss = loss if isinstance(loss, str) else getattr(loss, "__name__", type(loss).__name__)
            hints = origin.keras_hints(model)
        else:
            graph = Model(trainer.export() if isinstance(trainer, Trainer) else trainer)
            inputs, outputs, hints = graph.inputs, graph.outputs, PreprocessingHints.of(graph, origin.path)
        self._ports = [Port(value) for value in inputs]
        shape = Port(outputs[0]).shape or []
        self._width = shape[1] if len(outputs) == 1 and len(shape) == 2 and isinstance(shape[1], int) else None
        self.pixels = Pixels(hints, preprocess, crop, size, self._notices)
        self.classes = Classes(self._width, hints.metadata, self._notices)

    def read(self, path: Path, with_held_out: bool) -> tuple[_Part, _Part | None]:
        """The training data, and what is stored with it for validation."""
        parts = self._parts(path)
        first = next(name for name in (*_TRAINING, *parts) if name in parts)
        held = next((name for name in _HELD_OUT if name in parts and name != first and with_held_out), None)
        if held is not None:
            self._notices.append(f"Validating on the {held!r} part of '{path}'.")
        training = self._load(parts[first], path)
        if training.names and len(training.names) < 2 and isinstance(parts[first], Path):
            raise InputError(
                f"'{parts[first]}' has only the class {training.names[0]!r}. Give a folder for each class."
            )
        return training, None if held is None else self._load(parts[held], path)

    def read_held_out(self, path: Path) -> _Part:
        parts = self._parts(path)
        if name := next(name for name in (*_HELD_OUT, *parts) if name in parts):
            self._notices.append(f"Validating on the {name!r} part of '{path}'.")
        return self._load(parts[name], path)

    def read_test(self, path: Path) -> _Part:
        """The test part. It may lack some classes, so the training part beside it numbers them."""
        parts = self._parts(path)
        if name := next(name for name in (*reversed(_HELD_OUT), *parts) if name in parts):
            self._notices.append(f"Testing on the {name!r} part of '{path}'.")
        test, training = self._load(parts[name], path), next((parts[x] for x in _TRAINING if x in parts), None)
        names = test.names
        if isinstance(training, _Part):
            names = training.names
        elif training is not None and training is not parts[name] and training.is_dir():
            names = list(pictures.list_classes(training, []))
        self.classes.settle_for_scoring(names, path)
        return test

    def numbered(self, part: _Part, path: Path) -> _Pair:
        return part.x, self.classes.numbered(part.names, part.y, path)

    def dataset(self, training: _Pair, validation: _Pair | None) -> Dataset:
        y = self._targets(training[1])
        held = None if validation is None else (validation[0], self._targets(validation[1]))
        return Dataset(training[0], y, held, self.classes.names, self.pixels.done, list(dict.fromkeys(self._notices)))

    def _parts(self, path: Path) -> Mapping[str, Any]:
        if not path.exists():
            raise InputError(f"There is no '{path}'. {check_the_path()}")
        if path.suffix.lower() == ".npz" and not path.is_dir():
            return self._npz_parts(path)
        if not path.is_dir():
            return {"": path}
        if files := idx.find_idx(path):
            return {_part(name): file for name, file in files.items()}
        parts = {folder.name.lower(): folder for folder in pictures.subfolders(path)}
        if not any(name in parts and pictures.subfolders(parts[name]) for name in _TRAINING):
            return {"": path}  # "train" may also be a class, beside "car"
        for name in _HELD_OUT:
            if name in parts and not pictures.subfolders(parts[name]):
                self._notices.append(f"Skipped '{parts.pop(name)}', which has no folders of classes.")
        return parts

    def _targets(self, y: Any) -> Any:
        """Class numbers are checked, and made one-hot for those of Keras's losses that want it."""
        width = self._width or 1
        if not isinstance(y, np.ndarray) or y.dtype.kind not in "iu" or y.size != len(y) or width == 1:
            return y
        if y.max() >= width:
            raise InputError(
                f"The labels go up to {y.max()} (they must count from 0), but the model has {width} outputs. "
                f"Give it a last layer of {int(y.max()) + 1}."
            )
        if re.match("categorical|binary|cce", self._loss, re.IGNORECASE):
            return (y.reshape(-1, 1) == np.arange(width)).astype(np.float32)
        return y

    def _load(self, part: Path | _Part, path: Path) -> _Part:
        if isinstance(part, Path) and part.is_dir():
            return self._folder(part)
        if isinstance(part, Path):
            images, labels = idx.read_pair(part)
            part = _Part([images], labels, None)
        x, y, names = part
        if len(x) != len(self._ports):
            raise InputError(f"The model has {len(self._ports)} inputs, but '{path}' fills one. Give a .npz file.")
        counts = sorted({len(array) if array.ndim else 0 for array in (*x, y) if array is not None})
        if len(counts) > 1 or not counts[0]:
            listed = " and ".join(map(str, counts))
            raise InputError(f"The arrays of '{path}' have {listed} rows. Give each of them one row for each sample.")
        given = self.pixels.fitted(x, self._ports)
        return _Part(given[0] if len(given) == 1 else given, y, names)

    def _npz_parts(self, path: Path) -> dict[str, _Part]:
        arrays = read_tensors(path)
        stored_names = [arrays.pop(key) for key in list(arrays) if key.lower() in _NAMES]
        names = _texts(stored_names[0]) if stored_names else None
        if list(arrays) == ["arr_0", "arr_1"]:
            arrays = {"x": arrays["arr_0"], "y": arrays["arr_1"]}
        groups: dict[str, dict[str, Data]] = {}
        for key, array in arrays.items():
            part = "" if any(key == port.name for port in self._ports) else _part(key)
            name = re.sub(rf"^{part}[-_. ]?|[-_. ]?{part}$", "", key.lower()) if part else key.lower()
            groups.setdefault(part, {})[name] = array
        parts = {}
        for part, group in groups.items():
            aliases = _X if len(self._ports) == 1 else ()
            keys = [next((k for k in (port.name.lower(), *aliases) if k in group), None) for port in self._ports]
            target = next((group[key] for key in _Y if key in group and key not in keys), None)
            if None not in keys:
                parts[part] = _Part([group[str(key)] for key in keys], *_as_numbers(target, names, path))
        if not parts:
            wanted = "x" if len(self._ports) == 1 else ", ".join(port.name for port in self._ports)
            raise InputError(f"'{path}' holds {listing(arrays)}. Name its arrays {wanted} and y.")
        return parts

    def _folder(self, folder: Path) -> _Part:
        found = pictures.list_classes(folder, self._notices)
        if len(self._ports) > 1:
            raise InputError(f"The model has {len(self._ports)} inputs, but '{folder}' fills one. Give a .npz file.")
        form = self.pixels.format(self._ports[0])
        if form.framing.size is None:
            raise InputError("The model leaves the size of its images open. Give one, as in --image-size 224,224.")
        x, good = pictures.read_files([path for paths in found.values() for path in paths], form, folder, self._notices)
        y = np.repeat(np.arange(len(found), dtype=np.int64), list(map(len, found.values())))
        return _Part(x, y[good], list(found))


def _as_numbers(y: Data | None, names: list[str] | None, path: Path) -> tuple[Data | None, list[str] | None]:
    """Labels may be the names themselves."""
    if y is None or y.dtype.kind not in "US" or not y.ndim:
        return y, names
    if y.size != len(y):
        raise InputError(f"The labels of '{path}' have shape {y.shape}. Give one name for each sample.")
    texts = _texts(y)
    numbers = {name: n for n, name in enumerate(names or sorted(set(texts)))}
    if unknown := sorted(set(texts) - numbers.keys()):
        raise InputError(f"'{path}' has the label {unknown[0]!r}, which its classes lack. Add it to them.")
    return np.array([numbers[name] for name in texts], np.int64), names or list(numbers)


def _texts(array: Data) -> list[str]:
    return [x.decode(errors="backslashreplace") if isinstance(x, bytes) else str(x) for x in array.ravel().tolist()]


def _part(name: str) -> str:
    """Which part of a data set a name such as "x_train" or "t10k-" belongs to."""
    words = re.split(r"[-_. ]", re.sub(r"^[xy](?=[tv])|(?<=[nltd])[xy]$", "", name.lower()))
    return next((word for word in words if word and word in (*_TRAINING, *_HELD_OUT)), "")


def _split(pair: _Pair, fraction: float) -> tuple[_Pair, _Pair]:
    """Split at random, since files are often sorted by class, but alike in each run, so that one can be resumed."""
    count = len(pair[0][0] if isinstance(pair[0], list) else pair[0])
    order, y = shuffled(count, [0]), pair[1]
    if y is not None and y.dtype.kind in "iu" and y.size == count:
        # Spread each class evenly along the order, so that both sides get their share of it.
        labels, places = y.ravel()[order], np.empty(count)
        for label in np.unique(labels):
            rows = np.flatnonzero(labels == label)
            places[rows] = (np.arange(len(rows)) + 0.5) / len(rows)
        order = order[np.argsort(places, kind="stable")]
    first, last = map(np.sort, np.split(order, [split_point(count, fraction)]))
    return map_nest(lambda leaf: leaf[first], pair), map_nest(lambda leaf: leaf[last], pair)


def _declared(tensor: Any) -> onnx.ValueInfoProto:
    element = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(tensor.dtype))
    return onnx.helper.make_tensor_value_info(tensor.name, element, list(tensor.shape))
