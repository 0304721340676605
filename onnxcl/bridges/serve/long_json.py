"""Long JSON, read and written in short pieces.

One call of `json` holds the GIL until it ends, and makes a Python object of every number.
"""

from __future__ import annotations

import json
import json.decoder
import json.scanner
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from onnxcl.errors import InputError
from onnxcl.graph.dtypes import Data

PIECE_VALUES = 2**12
_PIECE_CHARACTERS = 2**15
_INDENT = 256  # the most white space that is looked through for what precedes a list
_NOT_PUNCTUATION = bytes(set(range(256)) - set(b"[],"))


@dataclass(frozen=True)
class LongList:
    """A list without strings or objects, perhaps nested, that is still text."""

    text: str
    start: int
    end: int

    def __repr__(self) -> str:
        return "a long list of numbers"

    def punctuation(self) -> bytes:
        return b"".join(piece.encode(errors="replace").translate(None, _NOT_PUNCTUATION) for piece in self._pieces())

    def runs(self) -> Iterator[list[Any]]:
        """The values, flat, a few at a time. Only for a list whose punctuation is that of some shape."""
        depth = 0
        for piece in self._pieces():
            opened, depth = depth, depth + piece.count("[") - piece.count("]")
            try:
                values = json.loads("[" * opened + piece.removesuffix(",") + "]" * depth)
            except ValueError as error:
                raise InputError(f"The request is not valid JSON, in a list of numbers: {error}.") from None
            while values and isinstance(values[0], list):
                values = list(chain.from_iterable(values))
            yield values

    def _pieces(self) -> Iterator[str]:
        """Each but the last ends with a comma."""
        start = self.start
        while start < self.end:
            cut = self.text.find(",", start + _PIECE_CHARACTERS, self.end) + 1 or self.end
            yield self.text[start:cut]
            start = cut


def is_shaped(punctuation: bytes, shape: Sequence[int]) -> bool:
    expected = b""
    for size in reversed(shape):
        if size * (len(expected) + 1) > len(punctuation):
            return False
        expected = b"[" + ((expected + b",") * size)[:-1] + b"]"
    return punctuation == expected


def loads(body: bytearray) -> Any:
    """As `json.loads`, but a long list of numbers comes back as a LongList."""
    return json.loads(body, cls=_Decoder if len(body) > _PIECE_CHARACTERS else None)


def dumps(flat: Data, start: int) -> bytes:
    """One piece of what stands between the brackets of a list."""
    text = json.dumps(flat[start : start + PIECE_VALUES].tolist())[1:-1]
    return (f", {text}" if start else text).encode()


class _Decoder(json.JSONDecoder):
    """With the library's scanner in Python, which lets other threads run, and takes a function for lists."""

    def __init__(self) -> None:
        super().__init__()
        self.parse_array = _parse_list
        self.scan_once = json.scanner.py_make_scanner(self)  # type: ignore[attr-defined]


def _parse_list(place: tuple[str, int], scan: Callable[..., Any]) -> Any:
    text, start = place[0], place[1] - 1
    if not start or text[max(start - _INDENT, 0) : start].rstrip().endswith(":"):  # so not a list's row
        end = len(text)
        for mark in '"{}':
            end = found if (found := text.find(mark, start, end)) >= 0 else end
        end = text.rfind("]", start, end) + 1
        if end - start > _PIECE_CHARACTERS and text.count("[", start, end) == text.count("]", start, end):
            return LongList(text, start, end), end
    return json.decoder.JSONArray(place, scan)  # type: ignore[attr-defined]
