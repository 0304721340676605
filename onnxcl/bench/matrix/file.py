"""The TOML file of a matrix, and the cells that it stands for."""

import re
import tomllib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Annotated, Any, TypeAlias, TypeVar

import pydantic
from pydantic import BeforeValidator, Field

from onnxcl.bench.catalogue import NAMES, did_you_mean, members, path_of, text_case
from onnxcl.bench.contestant import PRECISIONS
from onnxcl.bench.peers.registry import PEERS
from onnxcl.bench.suite import precisions_of
from onnxcl.bench.switches import SWITCHES
from onnxcl.errors import DeviceError, InputError
from onnxcl.runtime.opencl.device import choose_device, devices

VERSION = 1
_T = TypeVar("_T")
# One value may stand for a list of one.
_List: TypeAlias = Annotated[list[_T], BeforeValidator(lambda x: x if isinstance(x, list) else [x])]
_NonEmpty: TypeAlias = Annotated[_List[_T], Field(min_length=1)]
_Count: TypeAlias = Annotated[int, Field(ge=1)]
_Seconds: TypeAlias = Annotated[float, Field(gt=0, le=1e6)]
# Other words that people use, which no likeness of spelling would find.
_MEANT = {
    "timeout": "time_limit",
    "disable": "off",
    "optimisations": "off",
    "optimizations": "off",
    "torch": "pytorch",
    "ort": "onnxruntime",
    "float32": "fp32",
    "float16": "fp16",
}


class _Part(pydantic.BaseModel, extra="forbid", strict=True):
    models: _NonEmpty[str] | None = None
    batches: _NonEmpty[_Count] | None = None
    devices: _NonEmpty[Annotated[str, BeforeValidator(lambda x: str(x) if type(x) is int else x)]] | None = None
    precisions: _NonEmpty[str] = ["fp32"]
    peers: _NonEmpty[str] | None = None
    off: _List[_NonEmpty[str]] = []
    threads: _Count | None = None
    seconds: _Seconds = 3.0
    time_limit: _Seconds = 600.0


class _File(_Part):
    version: int = VERSION
    part: _List[_Part] = []


@dataclass(frozen=True)
class Cell:
    model: str  # as the file has it
    batch: int | None
    device: int
    precision: str
    off: tuple[str, ...]
    peers: tuple[str, ...] | None
    threads: int | None
    seconds: float
    time_limit: float
    source: str  # a built-in's name, or the model's whole path


def read_matrix(path: Path) -> list[Cell]:
    """Everything is checked now, so that no typo shows only after an hour."""
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"'{path}' cannot be read: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"'{path}' is not UTF-8, as TOML must be. Save it as that.") from error
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"'{path}' is not valid TOML: {error}.{_syntax_advice(path, str(error))}") from error
    try:
        if document.get("version", VERSION) != VERSION:
            raise InputError(f"version is {document['version']!r}, but this onnxcl reads version {VERSION}.")
        file = _File.model_validate(document)
        cells = [cell for part in _parts(file, path.parent) for cell in _cells(part, path.parent)]
    except pydantic.ValidationError as error:
        raise InputError("\n".join(f"'{path}': {_explained(problem)}" for problem in error.errors())) from error
    except InputError as error:
        raise InputError(f"'{path}': {error}") from error
    return list(dict.fromkeys(cells))


def _syntax_advice(path: Path, message: str) -> str:
    """The line that the parser's message names, and a hint if the trouble is likely to be its quotes."""
    advice = ""
    if number := re.search(r"at line (\d+)", message):
        line = path.read_text(encoding="utf-8-sig").split("\n")[int(number[1]) - 1]
        advice += "\n  " + line.strip().replace("\xa0", "<no-break space>")
    if re.match("Invalid (hex )?value|Unescaped", message):
        advice += "\nNames go in straight quotes, and a Windows path in single ones: ['models\\a.onnx']."
    return advice


def _parts(file: _File, folder: Path) -> Iterator[_Part]:
    """The parts, each filled in with the top-level keys that it does not set itself."""
    _check(file, "", folder)
    for number, part in enumerate(file.part or [_Part()], 1):
        where = f" of part {number}" if file.part else ""
        _check(part, where, folder)
        if not (part.models or file.models):
            raise InputError(f'models{where} is missing. Add, for example: models = ["resnet50"]')
        yield file.model_copy(update=part.model_dump(exclude_unset=True))


def _check(part: _Part, where: str, folder: Path) -> None:
    for name in part.models or ():
        if (path := path_of(name)) is not None and not (path and _path(path, folder).exists()):
            beside = _path(name, folder).parent.glob("*.*")
            near = [*NAMES, *(str(Path(name).parent / file.name) for file in beside)]
            raise InputError(
                f"models{where} has {name!r}, neither a built-in case nor a file in '{folder}'.{_guess(name, near)}"
            )
    switches = [name for off in part.off for name in off]
    for key, given, known in (
        ("precisions", part.precisions, PRECISIONS),
        ("peers", part.peers or (), PEERS),
        ("off", switches, SWITCHES),
    ):
        for name in given:
            if name not in known:
                raise InputError(f"{key}{where} has {name!r}.{_guess(name, known)} Choose from: {', '.join(known)}.")
    for name in part.devices or ():
        try:
            choose_device(name)
        except DeviceError as error:
            raise InputError(f"devices{where}: {error}") from error


def _source(model: str, folder: Path) -> str:
    if (path := path_of(model)) is None:
        return model
    whole, text = str(_path(path, folder).absolute()), text_case(model)
    return str(text._replace(model=whole)) if text else whole


def _cells(part: _Part, folder: Path) -> Iterator[Cell]:
    names: Sequence[str | None] = part.devices or [None]
    chosen = [devices().index(choose_device(name)) for name in names]
    switched = [(), *(tuple(name for name in SWITCHES if name in off) for off in part.off)]
    for device, (model, batches) in product(chosen, members(part.models or (), part.batches or [None])):
        source = _source(model, folder)
        for batch, precision, off in product(batches, precisions_of(model, part.precisions), switched):
            peers = tuple(part.peers) if part.peers and not off else None
            yield Cell(model, batch, device, precision, off, peers, part.threads, part.seconds, part.time_limit, source)


def _path(name: str, folder: Path) -> Path:
    return folder / (Path(name).expanduser() if name.startswith("~/") else name)


def _explained(problem: Any) -> str:
    place = problem["loc"]
    is_inside = place[0] == "part" and len(place) > 2
    key, where = (place[2], f" of part {place[1] + 1}") if is_inside else (place[0], "")
    if problem["type"] == "extra_forbidden":
        known = list((_Part if is_inside else _File).model_fields)
        return f"the key {key!r}{where} is unknown.{_guess(key, known)} The keys are: {', '.join(known)}."
    if problem["type"] == "too_short":
        return f"{key}{where} has an empty list. Fill it, or leave it out."
    wanted = "it should be a [[part]] table" if key == "part" else problem["msg"].replace("Input", "it")
    return f"{key}{where} has {problem['input']!r}, but {wanted}."


def _guess(word: str, known: Collection[str]) -> str:
    return did_you_mean(_MEANT.get(word.lower(), word.lower()), known, cutoff=0.55)
