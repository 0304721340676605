"""Choosing the next token from its logits."""

import math
from collections.abc import Callable, Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np

from onnxcl.errors import InputError, ModelError
from onnxcl.graph.dtypes import Data

_RULES: dict[str, tuple[type, Callable[[Any], bool], str]] = {
    "max_tokens": (Integral, lambda x: x > 0, "a positive whole number"),
    "temperature": (Real, lambda x: 0 <= x < math.inf, "a positive number, or 0 for the likeliest token"),
    "top_k": (Integral, lambda x: x >= 0, "a positive whole number, or 0 for all tokens"),
    "top_p": (Real, lambda x: 0 < x <= 1, "above 0 and at most 1"),
    "repetition_penalty": (Real, lambda x: 0 < x < math.inf, "a positive number, or 1 for none"),
    "seed": (Integral, lambda x: x >= 0, "a whole number that is not negative"),
}
_COLDEST = 1e-30  # a lower temperature counts as 0, since float32 could not divide by it
_BLOCK = 512  # tokens


def choose_settings(defaults: Mapping[str, Any], **arguments: Any) -> dict[str, Any]:
    """The arguments that are not None, and the folder's `defaults` for the others."""
    given = {name: value for name, value in arguments.items() if value is not None}
    stored = {"max_tokens": defaults.get("max_new_tokens"), "repetition_penalty": defaults.get("repetition_penalty")}
    if defaults.get("do_sample"):  # otherwise these are placeholders, such as a top_k of 1
        stored |= {name: defaults.get(name) for name in ("temperature", "top_k", "top_p")}
    elif not given.keys() & {"top_k", "top_p"}:
        stored["temperature"] = 0
    settings = {name: value for name, value in stored.items() if value is not None} | given
    for name, value in settings.items():
        kind, holds, wanted = _RULES[name]
        if isinstance(value, bool) or not isinstance(value, kind) or not holds(value):
            origin = "" if name in given else " That is the folder's default, so pass another."
            raise InputError(f"{name} must be {wanted}, not {value!r}.{origin}")
    return settings


class Sampler:
    """Applies the penalty, the temperature, top-k and top-p, in the order of transformers."""

    def __init__(
        self,
        prompt: list[int],
        *,
        temperature: float = 1,
        top_k: int = 0,
        top_p: float = 1,
        repetition_penalty: float = 1,
        seed: int | None = None,
    ) -> None:
        self._temperature, self._top_k, self._top_p = float(temperature), int(top_k), float(top_p)
        self._penalty, self._seen = float(repetition_penalty), np.unique(prompt)
        self._random = np.random.default_rng(seed)

    def choose(self, logits: Data) -> int:
        """It may overwrite `logits`."""
        token = _likeliest(logits)
        if not math.isfinite(best := float(logits[token])):
            raise ModelError(f"The model's logits are {best}. If it computes in float16, try one in float32.")
        if self._penalty != 1:
            logits = _widened(logits)
            seen = logits[self._seen]
            logits[self._seen] = np.where(seen > 0, seen / self._penalty, seen * self._penalty)
            token = _likeliest(logits)
        if self._temperature > _COLDEST:
            token = self._sample(_widened(logits))
        if self._penalty != 1 and token not in self._seen:
            self._seen = np.append(self._seen, token)
        return token

    def _sample(self, logits: Data) -> int:
        tokens = None
        if 0 < self._top_k < len(logits):
            tokens = _top(logits, self._top_k)
            logits = logits[tokens]
        with np.errstate(over="ignore", under="ignore"):
            logits -= logits.max()
            logits /= self._temperature
            weights = np.exp(logits, out=logits)
        if self._top_p < 1:
            nucleus = _nucleus(weights, self._top_p)
            place = int(nucleus[self._draw(weights[nucleus])])
        else:  # a block first, since a running sum over the whole vocabulary is slow
            start = _BLOCK * self._draw(np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)))
            place = start + self._draw(weights[start : start + _BLOCK])
        return place if tokens is None else int(tokens[place])

    def _draw(self, weights: Data) -> int:
        sums = np.cumsum(weights, dtype=np.float64)
        return int(np.searchsorted(sums, self._random.random() * sums[-1], side="right"))


def _top(logits: Data, count: int) -> Data:
    """The places of the `count` largest, and of any that tie with them."""
    # Each column's largest is a different token, so these give a floor that few tokens reach.
    width = min(max(4 * count, _BLOCK), len(logits))
    peaks = logits[: len(logits) // width * width].reshape(-1, width).max(0)
    places = np.flatnonzero(logits >= np.partition(peaks, -count)[-count])
    kept = logits[places]
    top: Data = places[kept >= np.partition(kept, -count)[-count]]
    return top


def _nucleus(weights: Data, share: float) -> Data:
    """The places of the fewest weights that reach `share` of the total."""
    total = float(weights.sum())
    # All lighter ones together weigh less than what is left out, so they need no sorting.
    places = np.flatnonzero(weights >= min((1 - share) * total / len(weights), float(weights.max())))
    places = places[np.argsort(-weights[places], kind="stable")]
    return places[: np.searchsorted(np.cumsum(weights[places], dtype=np.float64), share * total) + 1]


def _likeliest(logits: Data) -> int:
    """NumPy compares 16-bit floats slowly. Their bits are in the same order, but reversed among negative ones."""
    if logits.itemsize != 2:
        return int(logits.argmax())
    if math.isnan(logits[token := int(logits.view(np.uint16).argmax())]):  # a NaN may have either sign
        return token
    bits = logits.view(np.int16)
    token = int(bits.argmax())
    return token if bits[token] >= 0 else int(bits.argmin())


def _widened(logits: Data) -> Data:
    """As float32. Moving float16's bits is quicker than NumPy's conversion; it turns -inf into -65536."""
    if logits.dtype != np.float16:
        return logits.astype(np.float32, copy=False)
    bits = logits.view(np.int16).astype(np.int32)
    bits <<= 13
    bits &= ~(0b111 << 28)  # copies of the sign
    floats = bits.view(np.float32)
    floats *= 2.0 ** (127 - 15)  # the two biases of the exponent
    return floats
