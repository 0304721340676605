"""Turning tokens into text while they arrive."""

from collections.abc import Callable, Iterable, Iterator, Sequence


def decoded(tokens: Iterable[int], decode: Callable[[list[int]], str], before: list[int]) -> Iterator[str]:
    """The text that `tokens` add to the tokens `before`, in pieces of whole characters.

    A token's text depends on its neighbours: it may be part of a character, and it loses its leading space at the
    start of a text. So each piece is decoded behind the one before it.
    """
    pending: list[int] = []
    known, piece = decode(before), ""
    for token in tokens:
        pending.append(token)
        text = decode(before + pending)
        # One stray byte can spoil the whole run of bytes that it ends.
        piece = text[len(known) :] if text.startswith(known) else decode(pending)
        if piece and not piece.endswith("\N{REPLACEMENT CHARACTER}"):
            yield piece
            before, known, pending, piece = pending, decode(pending), [], ""
    if piece:
        yield piece


def until(pieces: Iterable[str], stops: Sequence[str]) -> Iterator[str]:
    """The text before the first of `stops`. What may be the beginning of one waits for the next piece."""
    beginnings = {stop[:size] for stop in stops for size in range(1, len(stop))}
    text = ""
    for piece in pieces:
        text += piece
        if found := [text.index(stop) for stop in stops if stop in text]:
            text = text[: min(found)]
            break
        safe = next((n for n in range(len(text)) if text[n:] in beginnings), len(text))
        if safe:
            yield text[:safe]
            text = text[safe:]
    if text:
        yield text
