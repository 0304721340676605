"""Turning TensorFlow's and Keras's page-long exceptions into short errors."""

import contextlib
import re
from collections.abc import Iterator

from onnxcl.errors import ConversionError

_LONGEST = 400
_ANSI_CODE = re.compile(r"\x1b\[[0-9;]*m")


class Refusal(ValueError):
    """A node that cannot be translated, found outside its own handler."""

    def __init__(self, name: str, cause: str) -> None:
        super().__init__(cause)
        self.name = name


def gist(error: BaseException) -> str:
    """The part of an exception's text that states the cause."""
    text = _ANSI_CODE.sub("", str(error))
    # An error in a running graph starts with a stack; its cause stands just before the node's name.
    if found := re.search(r"([^\n]+)\n\s*\[\[\{\{node ([^}]+)\}\}\]\]", text):
        text = f"{found[1]} (at '{found[2]}')"
    # So does one from tracing, where each frame is a line with the file and a line of code.
    text = re.sub(r'in user code:\s*(?:File "[^\n]*\n[^\n]*\n\s*)+', "", text)
    text = re.split(r"Arguments received by|Full object config", text)[0]
    text = " ".join(text.split()) or type(error).__name__
    return text if len(text) <= _LONGEST else text[:_LONGEST] + "…"


@contextlib.contextmanager
def explained(what: str, fix: str = "") -> Iterator[None]:
    """Report any exception as a ConversionError: these libraries, and users' layers, raise every kind there is."""
    try:
        yield
    except ConversionError:
        raise
    except Exception as error:
        raise ConversionError(f"{what}: {gist(error)}\n{fix}".strip()) from error
