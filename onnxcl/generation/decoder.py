"""Feeding tokens to a decoder, and keeping its KV cache from one call to the next."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onnxcl.engine.feeds import NodeArg
from onnxcl.errors import UnsupportedError, abridged
from onnxcl.generation.folder import Folder
from onnxcl.graph.dtypes import Data, DType
from onnxcl.inference.session import InferenceSession
from onnxcl.runtime.array import Array, sliced

_CHUNK = 256  # tokens of a prompt in one call, since each has a row of logits
_INPUTS = ("input_ids", "attention_mask", "position_ids", "use_cache_branch", "num_logits_to_keep")


@dataclass
class Cache:
    """The keys and values of `tokens`, by the name of their input. Without arrays, the tokens mean nothing."""

    tokens: list[int] = field(default_factory=list)
    arrays: dict[str, Array] = field(default_factory=dict)

    def rewind(self, prompt: list[int]) -> None:
        """Keep what `prompt` begins with, but never its last token, whose logits are needed."""
        arrays, self.arrays = self.arrays, {}
        length, kept = len(self.tokens), 0
        # A model with a sliding window may have dropped the earliest positions.
        if arrays and all(x.shape[-2] == length for x in arrays.values()):
            most = min(length, len(prompt) - 1)
            kept = next((n for n in range(most) if prompt[n] != self.tokens[n]), most)
        if 0 < kept < length:
            arrays = {name: sliced(x, len(x.shape) - 2, 0, kept) for name, x in arrays.items()}
        del self.tokens[kept:]
        self.arrays = arrays if kept else {}


class Decoder:
    """A session whose inputs are tokens and a cache. It has no state, so several answers may share it."""

    def __init__(self, session: InferenceSession, folder: Folder) -> None:
        self._session = session
        inputs, outputs = {x.name: x for x in session.get_inputs()}, {x.name for x in session.get_outputs()}
        self._presents = {name: present for name in inputs if (present := _present(name, outputs))}
        model = folder.model.name
        if unknown := [name for name in inputs if name not in _INPUTS and name not in self._presents]:
            raise UnsupportedError(
                f"{model} needs {abridged(unknown)}, but text is generated only by a decoder that takes tokens and "
                "a KV cache, with no encoder. Run it with InferenceSession."
            )
        if "input_ids" not in inputs or "logits" not in outputs or not self._presents:
            raise UnsupportedError(
                f"{model} is not a decoder with a KV cache, which takes input_ids and past_key_values, and gives "
                "logits and present. Choose another file, or export it with the task text-generation-with-past."
            )
        self._types = {name: _dtype(inputs[name]) for name in _INPUTS if name in inputs}
        self._empty = {name: _empty_cache(inputs[name], folder) for name in self._presents}
        self._donated = list(self._presents)
        self._first_chunk = 1 if inputs["input_ids"].shape[1:] == [1] else _CHUNK
        # The branch with a cache was traced for one token, so it may have no causal mask.
        self._later_chunks = 1 if "use_cache_branch" in inputs else self._first_chunk

    def extend(self, cache: Cache, tokens: list[int]) -> Data:
        """Add `tokens` to `cache`, and give the logits of the next one. A failure leaves `cache` without arrays."""
        arrays, cache.arrays = cache.arrays, {}
        while tokens:
            size = self._later_chunks if arrays else self._first_chunk
            chunk, tokens = tokens[:size], tokens[size:]
            feed = self._feed(chunk, len(cache.tokens)) | (arrays or self._empty)
            outputs = self._session.execute(feed, donate=self._donated)
            arrays = {past: outputs[present] for past, present in self._presents.items()}
            cache.tokens += chunk
        logits: Array = outputs["logits"]
        if (rows := logits.shape[-2]) > 1:
            logits = sliced(logits, len(logits.shape) - 2, rows - 1, 1)
        row = logits.numpy().reshape(-1)
        cache.arrays = arrays
        return row

    def _feed(self, tokens: list[int], past: int) -> dict[str, Any]:
        types, total = self._types, past + len(tokens)
        feed = {"input_ids": np.array([tokens], types["input_ids"])}
        if "attention_mask" in types:
            feed["attention_mask"] = np.ones((1, total), types["attention_mask"])
        if "position_ids" in types:
            feed["position_ids"] = np.arange(past, total, dtype=types["position_ids"])[None]
        if "use_cache_branch" in types:
            feed["use_cache_branch"] = np.array([past > 0])
        if "num_logits_to_keep" in types:
            feed["num_logits_to_keep"] = np.array(1, types["num_logits_to_keep"])
        return feed


def _present(name: str, outputs: set[str]) -> str | None:
    """The output that is fed back to the input `name`."""
    candidates = (name.replace("past_key_values", "present"), name.replace("past", "present"))
    return next((x for x in candidates if x != name and x in outputs), None)


def _dtype(port: NodeArg) -> DType:
    name = port.type.removeprefix("tensor(").removesuffix(")")
    return np.dtype("float32" if name == "float" else name)


def _empty_cache(port: NodeArg, folder: Folder) -> Data:
    """Its axes are the batch, the heads if there are several, the positions, and a head's size."""
    if len(port.shape) not in (3, 4) or isinstance(port.shape[-2], int):
        raise UnsupportedError(
            f"The KV cache {port.name!r} has shape {port.shape}, but it must grow along its last axis but one. "
            "Export the model with optimum or onnxruntime-genai."
        )
    known = [1, folder.heads, 0, folder.head_size] if len(port.shape) == 4 else [1, 0, folder.head_size]
    shape = [size if isinstance(size, int) else other for size, other in zip(port.shape, known, strict=True)]
    if None in shape:
        raise UnsupportedError(
            f"The KV cache {port.name!r} has shape {port.shape}, and the folder does not give its open sizes. "
            "Copy the genai_config.json or config.json that came with the model."
        )
    return np.zeros([size or 0 for size in shape], _dtype(port))
