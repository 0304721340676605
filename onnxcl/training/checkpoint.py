"""Checkpoints: one safetensors file, whose metadata holds as JSON whatever is not an array."""

import json
import os
import re
import zlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import ml_dtypes
import numpy as np
import safetensors
import safetensors.numpy

from onnxcl.data.tensor_files import is_outside_numpy
from onnxcl.errors import InputError, TrainingError, listing
from onnxcl.graph.dtypes import Data
from onnxcl.storage.writing import write_file
from onnxcl.training.checkpoint_schema import STATE, fits
from onnxcl.training.optimizers import Optimizer
from onnxcl.training.source import Owner, Progress
from onnxcl.training.state import TrainingState

_FORMAT, _VERSION = "onnxcl.checkpoint", 3
_KERAS_SLOTS = {"peak": "velocity_hat", "average": "average_gradient"}  # by their names up to version 2
_ITERATION = "iteration", ""
ELSEWHERE = "Choose another place for this run's checkpoint, or delete that one to start again."


@dataclass
class Checkpoint:
    progress: Progress
    seed: int
    learning_rate: float | None  # None under a schedule
    optimizer: dict[str, Any]
    trainable: list[str]
    run: dict[str, Any] | None = None  # where `fit` had got to
    models: Sequence[str] = ()  # the fingerprints of those that its run began or went on from. Version 1 has none

    @classmethod
    def of(cls, state: TrainingState, models: Sequence[str], run: dict[str, Any] | None = None) -> Self:
        progress = state.progress()
        check_finite(progress, state)
        settings = _settings(state.source.optimizer)
        return cls(progress, state.seed, fixed_rate(state), settings, [*state.source.trainable], run, models)

    def restore(self, state: TrainingState) -> None:
        state.restore(self.progress)
        state.seed = self.seed
        if self.learning_rate is not None and fixed_rate(state) is not None:
            state.learning_rate = self.learning_rate

    def fitted(self, state: TrainingState, path: Path, advice: str) -> Self:
        """A copy with the state's names for the variables. Raises InputError for another model or optimizer."""
        own, variables = self, state.weights()
        # Keras numbers the layers of a process as they are made, so a model that is built again has other names.
        if state.source.keras_model is not None and _unnumbered(self.progress.variables) == _unnumbered(variables):
            pairs = zip(self.progress.variables, variables, strict=True)
            own = self._renamed({old: [Owner(new)] for old, new in pairs})
        elif state.source.keras_model is None and not self.models:
            own = self._upgraded(state)
            if unwanted := [name for name in own.trainable if name not in state.source.trainable]:
                raise InputError(
                    f"The checkpoint '{path}' is of a run with other weights frozen: {unwanted[0]} is trained there, "
                    f"but frozen here. To go on with it, name {listing(unwanted)} in trainable=. {advice}"
                )
        if state.source.traces_update and self.optimizer and _ITERATION not in self.progress.slots:
            own = own._with_keras_slots()
        trained, to_train = dict.fromkeys(own.trainable, "trained"), dict.fromkeys(state.source.trainable, "trained")
        for what, found in (
            ("another model", difference(_types(own.progress.variables), _types(variables))),
            ("a run with other weights frozen", difference(trained, to_train, "frozen")),
            ("another optimizer", difference(_set(self.optimizer), _set(_settings(state.source.optimizer)), "unset")),
        ):
            if found:
                raise InputError(f"The checkpoint '{path}' is of {what}: {found}. {advice}")
        return own

    def may_resume(self, state: TrainingState, model: str) -> bool:
        """Whether it is of the model with this fingerprint, or has the weights that the state has already."""
        if not self.models or model in self.models:
            return True
        return all(np.array_equal(x, self.progress.variables[name]) for name, x in state.weights().items())

    def _upgraded(self, state: TrainingState) -> Self:
        """Version 1 has an ONNX file's own names and layouts, and lacks the weights that were not taken for such."""
        variables, owners = state.weights(), state.source.owners
        own = self._renamed({old: {*new, Owner(old)} if old in variables else new for old, new in owners.items()})
        stored = own.progress.variables
        kept = {name: x for name, x in stored.items() if name in variables}
        trained = [*own.trainable, *(name for name in state.source.trainable if name not in stored)]
        return replace(own, progress=replace(own.progress, variables=variables | kept), trainable=trained)

    def _with_keras_slots(self) -> Self:
        """Up to version 2, a Keras model had the slots of our own optimizers, which count no steps."""
        slots = {(_KERAS_SLOTS.get(slot, slot), name): x for (slot, name), x in self.progress.slots.items()}
        return replace(self, progress=replace(self.progress, slots=slots | {_ITERATION: np.array(self.progress.steps)}))

    def _renamed(self, owners: Mapping[str, Collection[Owner]]) -> Self:
        def of(name: str) -> Collection[Owner]:
            return owners.get(name, [Owner(name)])

        def rename(tree: Any) -> Any:
            if not isinstance(tree, dict):
                return tree
            return {
                new.name: new.undo(item) if isinstance(item, np.ndarray) else rename(item)
                for key, item in tree.items()
                for new in of(key)
            }

        slots = {(slot, new.name): new.undo(x) for (slot, name), x in self.progress.slots.items() for new in of(name)}
        progress = Progress(rename(self.progress.variables), slots, self.progress.steps)
        trainable = [new.name for name in self.trainable for new in of(name)]
        return replace(self, progress=progress, trainable=trainable, run=rename(self.run))

    def write(self, path: Path) -> None:
        arrays: dict[str, Data] = {}
        slots: dict[str, dict[str, Data]] = {}
        for (slot, name), value in self.progress.slots.items():
            slots.setdefault(slot, {})[name] = value
        tree = vars(self) | {"variables": self.progress.variables, "slots": slots, "steps": self.progress.steps}
        del tree["progress"]
        text = json.dumps(_encode(tree, "", arrays))
        header = {"format": _FORMAT, "version": str(_VERSION), "state": text, "crc32": _checksum(text, arrays)}
        write_file(path, safetensors.numpy.save(arrays, header), make_folder=True)

    @classmethod
    def read(cls, path: Path, advice: str) -> Self:
        damaged = InputError(f"'{path}' is not a checkpoint, or is damaged or cut short. {advice}")
        try:
            with safetensors.safe_open(path, "np") as file:
                header = file.metadata() or {}
                if header.get("format") != _FORMAT:
                    raise InputError(f"'{path}' is a safetensors file, but not a checkpoint of onnxcl's. {advice}")
                if int(header["version"]) > _VERSION:
                    raise InputError(
                        f"The checkpoint '{path}' has format {header['version']}, but this onnxcl reads up to "
                        f"{_VERSION}. Upgrade onnxcl."
                    )
                arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            if _checksum(header["state"], arrays) != header["crc32"]:
                raise damaged
            tree = _decode(json.loads(header["state"]), arrays)
        except OSError as error:
            raise InputError(f"The checkpoint '{path}' cannot be read. Check the path and its permissions.") from error
        except (safetensors.SafetensorError, KeyError, ValueError, TypeError, RecursionError) as error:
            raise damaged from error
        if not fits(tree, STATE):
            raise damaged
        slots = {(slot, name): x for slot, values in tree.pop("slots").items() for name, x in values.items()}
        if not tree["variables"].keys() >= {*tree["trainable"], *(name for _, name in slots if name)}:
            raise damaged
        return cls(Progress(tree.pop("variables"), slots, tree.pop("steps")), **tree)


def locate(place: str | os.PathLike[str]) -> Path:
    """The file that a user means. A name without a suffix is a folder to keep it in."""
    path = Path(place).expanduser()
    try:
        is_folder = path.is_dir() or os.fspath(place).endswith(("/", os.sep)) or not (path.suffix or path.exists())
    except OSError as error:
        raise InputError(f"'{path}' cannot hold a checkpoint: {error.strerror}. Choose another place.") from error
    return path / "checkpoint.safetensors" if is_folder else path


def fixed_rate(state: TrainingState) -> float | None:
    optimizer = state.source.optimizer
    return None if optimizer is None or callable(optimizer.learning_rate) else float(state.learning_rate)


def check_finite(progress: Progress, state: TrainingState) -> None:
    trainable = set(state.source.trainable)
    for name, value in (
        *progress.variables.items(),
        *((name or slot, x) for (slot, name), x in progress.slots.items()),
    ):
        # A frozen mask may well hold infinities.
        if not np.isfinite(value).all() and (name in trainable or np.isnan(value).any()):
            raise TrainingError(
                f"Training diverged: {name!r} is not finite after step {progress.steps}. {state.divergence_advice}"
            )


def difference(stored: Mapping[str, Any], wanted: Mapping[str, Any], absent: str = "absent") -> str | None:
    for name in (*stored, *wanted):
        if (there := stored.get(name, absent)) != (here := wanted.get(name, absent)):
            return f"{name} is {there} there, but {here} here"
    return None


def _unnumbered(names: Iterable[str]) -> list[str]:
    return [re.sub(r"_\d+", "", name) for name in names]


def _types(arrays: Mapping[str, Data]) -> dict[str, str]:
    return {name: f"{x.dtype}{list(x.shape)}" for name, x in arrays.items()}


def _settings(optimizer: Optimizer | None) -> dict[str, Any]:
    """Keras hands some of them back rounded to float32."""
    described = {} if optimizer is None else optimizer._described()
    return {name: x if x is None or isinstance(x, str) else float(f"{x:.6g}") for name, x in described.items()}


def _set(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value}


def _encode(value: Any, where: str, arrays: dict[str, Data]) -> Any:
    """A tree as JSON can hold it. Each array moves to `arrays`, under its path, such as "variables/dense/kernel"."""
    if isinstance(value, np.ndarray):
        while where in arrays:
            where += "'"
        # Safetensors cannot give NumPy the types that it lacks, such as bfloat16.
        is_extension = is_outside_numpy(value.dtype)
        arrays[where] = np.asarray(value.view(f"u{value.itemsize}") if is_extension else value, order="C")
        return {"$array": where, "dtype": value.dtype.name}
    prefix = f"{where}/" if where else ""
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: _encode(item, prefix + key, arrays) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_encode(item, f"{prefix}{n}", arrays) for n, item in enumerate(value)]
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    if hasattr(value, "__array__"):
        return _encode(np.asarray(value)[()], where, arrays)
    raise InputError(
        f"A checkpoint cannot hold {where!r}, a {type(value).__name__}. "
        "Keep to numbers, text, arrays, lists, and dicts whose keys are text."
    )


def _decode(value: Any, arrays: Mapping[str, Data]) -> Any:
    if isinstance(value, dict):
        if "$array" in value:
            stored, dtype = arrays[value["$array"]], value["dtype"]
            # Only the types that `_encode` has disguised. NumPy would parse a whole record out of other text.
            return stored if dtype == stored.dtype.name else stored.view(getattr(ml_dtypes, dtype, ""))
        return {key: _decode(item, arrays) for key, item in value.items()}
    return [_decode(item, arrays) for item in value] if isinstance(value, list) else value


def _checksum(text: str, arrays: Mapping[str, Data]) -> str:
    total = zlib.crc32(text.encode())
    for name in sorted(arrays):
        total = zlib.crc32(arrays[name].reshape(-1).view(np.uint8).data, total)
    return f"{total:08x}"
