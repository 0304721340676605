"""Long JSON, read and written in short pieces.

One call of `json` holds the GIL until it ends, and makes a Python object of every number.
"""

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
_MAX_INDENT = 256  # characters of white space that may stand between a key and its list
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
        """Its brackets and commas alone, which show its shape."""
        return b"".join(piece.encode(errors="replace").translate(None, _NOT_PUNCTUATION) for piece in self._pieces())

    def runs(self) -> Iterator[list[Any]]:
        """The values, flat, a few at a time. The list must be evenly nested, as `is_shaped` tells."""
        open_before = 0
        for piece in self._pieces():
            open_after = open_before + piece.count("[") - piece.count("]")
            try:
                values = json.loads("[" * open_before + piece.removesuffix(",") + "]" * open_after)
            except ValueError as error:
                raise InputError(f"The request is not valid JSON, in a list of numbers: {error}.") from None
            while values and isinstance(values[0], list):
                values = list(chain.from_iterable(values))
            yield values
            open_before = open_after

    def _pieces(self) -> Iterator[str]:
        """The text in pieces, each of which but the last ends with a comma."""
        start = self.start
        while start < self.end:
            comma = self.text.find(",", start + _PIECE_CHARACTERS, self.end)
            cut = self.end if comma < 0 else comma + 1
            yield self.text[start:cut]
            start = cut


def is_shaped(punctuation: bytes, shape: Sequence[int]) -> bool:
    """Whether these are the brackets and commas of a list of this shape."""
    expected = b""
    for size in reversed(shape):
        if size * (len(expected) + 1) > len(punctuation):  # a huge shape must not be spelled out
            return False
        expected = b"[" + ((expected + b",") * size)[:-1] + b"]"
    return punctuation == expected


def loads(body: bytearray) -> Any:
    """As `json.loads`, but a long list of numbers comes back as a LongList."""
    return json.loads(body, cls=_Decoder if len(body) > _PIECE_CHARACTERS else None)


def dump_piece(flat: Data, start: int) -> bytes:
    """The values of one piece as JSON, to stand between the brackets of a list."""
    text = json.dumps(flat[start : start + PIECE_VALUES].tolist())[1:-1]
    return (f", {text}" if start else text).encode()


class _Decoder(json.JSONDecoder):
    """Uses the library's Python scanner, which lets other threads run and takes our function for lists."""

    def __init__(self) -> None:
        super().__init__()
        self.parse_array = _parse_list
        self.scan_once = json.scanner.py_make_scanner(self)  # type: ignore[attr-defined]


def _parse_list(place: tuple[str, int], scan: Callable[..., Any]) -> Any:
    text, after_bracket = place
    start = after_bracket - 1
    follows_key = text[max(start - _MAX_INDENT, 0) : start].rstrip().endswith(":")
    if start == 0 or follows_key:  # and so is no row of another list
        end = len(text)
        for mark in '"{}':  # a list of numbers ends at the last bracket before any of these
            if (found := text.find(mark, start, end)) >= 0:
                end = found
        end = text.rfind("]", start, end) + 1
        if end - start > _PIECE_CHARACTERS and text.count("[", start, end) == text.count("]", start, end):
            return LongList(text, start, end), end
    return json.decoder.JSONArray(place, scan)  # type: ignore[attr-defined]
