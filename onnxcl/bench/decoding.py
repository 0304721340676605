"""A contestant that times a language model: a prompt, or tokens that are each fed back through the host.

Its answer is the logits after the prompt and after a few given tokens, since a last bit could change a chosen one.
"""

from collections.abc import Sequence
from functools import partial
from typing import Protocol

import numpy as np

from onnxcl.bench.contestant import Contestant
from onnxcl.bench.text import TIMED_TOKENS, Text
from onnxcl.graph.dtypes import Data


class Decoder(Protocol):
    """A model with its KV cache, which starts empty."""

    def feed(self, tokens: Sequence[int]) -> int:
        """Append the tokens, and return the likeliest one after them."""

    def logits(self) -> Data:
        """Those from which the latest token was chosen."""

    def rewind(self, length: int) -> None:
        """Forget all but the first tokens."""


def answer(decoder: Decoder, text: Text) -> list[Data]:
    return [part for tokens in (text.prompt, *zip(text.forced)) for part in _checked_feed(decoder, tokens)]


def decoding(name: str, device: str, setup: str, decoder: Decoder, text: Text) -> Contestant:
    if not text.forced:
        call, prepare = partial(decoder.feed, text.prompt), partial(decoder.rewind, 0)

        def prompt_outputs() -> list[Data]:
            prepare()
            return answer(decoder, text)

        return Contestant(name, device, setup, call, prompt_outputs, prepare=prepare)
    after_prompt, token = _checked_feed(decoder, text.prompt), 0

    def rewind() -> None:
        nonlocal token
        decoder.rewind(len(text.prompt))
        token = decoder.feed(text.forced[:1])  # this one pays for what rewinding has left to do

    def generate() -> int:
        nonlocal token
        for _ in range(TIMED_TOKENS):
            token = decoder.feed([token])
        return token

    def outputs() -> list[Data]:
        decoder.rewind(len(text.prompt))
        return after_prompt + [part for forced in text.forced for part in _checked_feed(decoder, [forced])]

    return Contestant(name, device, setup, generate, outputs, repeats=TIMED_TOKENS, prepare=rewind)


def _checked_feed(decoder: Decoder, tokens: Sequence[int]) -> list[Data]:
    """The logits, and whether the chosen token has the largest."""
    chosen = decoder.feed(tokens)
    logits = decoder.logits().astype(np.float32).ravel()
    return [logits, np.array(logits[chosen] == logits.max())]
