"""Every failure that onnxcl reports. A message says what went wrong, where, and what to do."""

import unicodedata
from collections.abc import Collection, Iterable
from pathlib import Path


class Error(Exception):
    """The base of all of onnxcl's errors."""

    def __str__(self) -> str:
        """A message may quote a model, and is bound for a terminal."""
        return harmless(super().__str__())


class ModelError(Error):
    """The model cannot be read, or breaks the ONNX specification."""


class UnsupportedError(Error):
    """The model is valid, but asks for something that onnxcl or the device cannot do."""


class InputError(Error):
    """An argument or an input does not fit the model."""


class DeviceError(Error):
    """There is no usable OpenCL device, or the driver failed."""


class ConversionError(Error):
    """A TensorFlow or Keras model could not be exported to ONNX."""


class TrainingError(Error):
    """The loss or the weights have stopped being finite."""


class FallbackWarning(UserWarning):
    """Some of a model's operators run on the CPU instead of the OpenCL device."""


def check_the_path() -> str:
    """Advice on a file that is missing."""
    try:
        return f"Check the path (the current folder is {Path.cwd()})."
    except OSError:
        return "Check the path (the current folder has been deleted)."


def one_line(name: str) -> str:
    """A name from a model or a file, with the characters that would steer a terminal spelt out."""
    return "".join(c if _is_text(c) else c.encode("unicode_escape").decode() for c in name)


def listing(names: Iterable[str]) -> str:
    return ", ".join(map(one_line, names))


def abridged(names: Collection[str], most: int = 3) -> str:
    shown = listing(list(names)[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


def harmless(text: str) -> str:
    """`one_line` for text whose line breaks are to stay."""
    return "\n".join(map(one_line, text.split("\n")))


def _is_text(character: str) -> bool:
    """Python calls wide spaces and the joiners of Persian and of emoji unprintable, but they steer nothing."""
    return character.isprintable() or unicodedata.category(character) == "Zs" or character in "\u200c\u200d"
