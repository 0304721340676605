"""What a user may say about a conversion, besides its source."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from onnxcl.errors import ConversionError

_TYPES = ("bool", "float16", "float32", "float64", *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)))
_ANY = ("keras", "h5", "saved_model", "frozen", "object")
# Each setting that only some sources have: the option's names, and those sources.
_LIMITED = {
    "signature": ("signature (--signature)", ("saved_model", "tflite"), "a SavedModel or a .tflite file"),
    "stream": ("stream (--stream)", ("tflite",), "a .tflite file"),
    "inputs": ("inputs (--from-tensor)", ("frozen",), "a frozen .pb graph"),
    "outputs": ("outputs (--to-tensor)", ("frozen",), "a frozen .pb graph"),
    "custom_objects": ("custom_objects (--custom-objects)", ("keras", "h5"), "a .keras or .h5 file"),
    "example": ("example (--example)", (*_ANY, "tflite"), "a model that is converted"),
    "input_signature": (
        "input_signature (--spec)",
        _ANY,
        "a model that is converted, and not from a .tflite file",
    ),
}


@dataclass(frozen=True)
class Settings:
    """The arguments of `convert`. The command line gives plain data alone, whose `repr` can key the cache."""

    input_signature: Any = None  # a nest of tf.TensorSpec, or of Spec
    example: Mapping[str, Any] | str | os.PathLike[str] | None = None
    signature: str | None = None
    inputs: Sequence[str] | None = None
    outputs: Sequence[str] | None = None
    custom_objects: Mapping[str, Any] | str | os.PathLike[str] | None = None
    safe_mode: bool = True
    stream: bool | None = None

    def files(self) -> list[Path]:
        return [Path(path) for path in (self.example, self.custom_objects) if isinstance(path, str | os.PathLike)]

    def check(self, format: str) -> None:
        """A setting that would have no effect is a misunderstanding, which is better told than ignored."""
        for field, (option, formats, sources) in _LIMITED.items():
            if getattr(self, field) is not None and format not in formats:
                raise ConversionError(f"{option} is only for {sources}. Leave it out.")
        for path in self.files():
            if not path.is_file():
                raise ConversionError(f"'{path}' is not a file. Check the path.")


_settings: ContextVar[Settings | None] = ContextVar("settings", default=None)


@contextlib.contextmanager
def exporting_with(settings: Settings) -> Iterator[None]:
    """The settings of every `cached_export` in this block, so that a command need not hand them down to each one."""
    token = _settings.set(settings)
    try:
        yield
    finally:
        _settings.reset(token)


def current_settings() -> Settings:
    return _settings.get() or Settings()


class Spec(NamedTuple):
    """A tf.TensorSpec that needs no TensorFlow."""

    shape: tuple[int | None, ...]
    dtype: str
    name: str


def parse_spec(text: str) -> Spec:
    found = re.fullmatch(r"(.+)=(?:([a-z]+\d*):)?((?:\d+|\?)(?:,(?:\d+|\?))*)?", text.replace(", ", ","))
    if not found or (found[2] or "float32") not in _TYPES:
        raise ConversionError(
            f"--spec takes a name, perhaps a type, and sizes, such as 'ids=int32:?,128', not {text!r}."
        )
    sizes = found[3].split(",") if found[3] else []
    return Spec(tuple(None if size == "?" else int(size) for size in sizes), found[2] or "float32", found[1])
