"""The public face of a language model."""

from __future__ import annotations

import os
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

from onnxcl.errors import InputError
from onnxcl.generation.decoder import Cache, Decoder
from onnxcl.generation.folder import Folder
from onnxcl.generation.pieces import decoded, until
from onnxcl.generation.sampling import Sampler, choose_settings
from onnxcl.inference.session import InferenceSession, check_options

if TYPE_CHECKING:
    from collections.abc import Generator as Closable

    from onnxcl.generation.chat import ChatTemplate

Prompt = str | Sequence[Mapping[str, Any]]


class Generator:
    """A language model on an OpenCL device, with the tokenizer, the chat template and the defaults of its folder."""

    def __init__(
        self, folder: str | os.PathLike[str], file: str | os.PathLike[str] | None = None, **session_options: Any
    ) -> None:
        """`file` chooses among several ONNX files in `folder`."""
        check_options(session_options)
        self._folder = Folder(folder, file)
        self._tokenizer = self._folder.tokenizer()
        self._ends: set[int | None] = set(self._folder.end_tokens)
        if end := self._folder.special_tokens().get("eos_token"):
            self._ends.add(self._tokenizer.token_to_id(end))
        self._session = InferenceSession(self._folder.model, **session_options)
        self._decoder = Decoder(self._session, self._folder)
        # An answer takes the cache out of here while it runs, so one that starts meanwhile makes its own.
        self._idle: deque[Cache] = deque(maxlen=1)

    def generate(
        self,
        prompt: Prompt,
        *,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        repetition_penalty: float | None = None,
        stop: str | Sequence[str] | None = None,
        seed: int | None = None,
    ) -> str:
        """What follows a string, or the answer to a list of messages. An option left out comes from the folder."""
        pieces = self.stream(
            prompt,
            max_tokens=max_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            repetition_penalty=repetition_penalty,
            stop=stop,
            seed=seed,
        )
        return "".join(pieces)

    def stream(
        self,
        prompt: Prompt,
        *,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        repetition_penalty: float | None = None,
        stop: str | Sequence[str] | None = None,
        seed: int | None = None,
        _on_token: Callable[[], None] = lambda: None,
    ) -> Closable[str, None, None]:
        """The text of `generate`, in pieces as they are made."""
        settings = choose_settings(
            self._folder.defaults,
            max_tokens=max_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            repetition_penalty=repetition_penalty,
            seed=seed,
        )
        stops, tokens = _stop_strings(stop), self._encode(prompt)
        context = self._folder.context or sys.maxsize
        if len(tokens) >= context:
            raise InputError(
                f"The prompt has {len(tokens):,} tokens, but the model's context holds {context:,}, "
                "the answer included. Shorten the prompt, or start a new chat."
            )
        limit = min(settings.pop("max_tokens", context), context - len(tokens))
        answer = self._answer(tokens, limit, Sampler(tokens, **settings), _on_token)
        return self._pieces(answer, tokens if isinstance(prompt, str) else [], stops)

    def close(self) -> None:
        """Release the device memory of the model and its cache."""
        self._idle.clear()
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @cached_property
    def _template(self) -> ChatTemplate:
        from onnxcl.generation.chat import ChatTemplate

        return ChatTemplate(self._folder)

    def _encode(self, prompt: Prompt) -> list[int]:
        if not isinstance(prompt, str | list | tuple):
            raise InputError(f"A prompt is a string or a list of messages, not {type(prompt).__name__}.")
        if not prompt:
            raise InputError("The prompt is empty. Give a text to continue, or a message to answer.")
        text = prompt if isinstance(prompt, str) else self._template.render(prompt)
        try:
            text.encode()
        except UnicodeError:
            raise InputError("The prompt holds bytes that are not text. Convert it to UTF-8.") from None
        # A template writes its own special tokens.
        encoding = self._tokenizer.encode(text, add_special_tokens=isinstance(prompt, str))
        tokens: list[int] = encoding.ids
        if not tokens:
            raise InputError("The tokenizer finds no token in the prompt. Give it more text.")
        has_two_starts = encoding.sequence_ids[0] is None and tokens[1:2] == tokens[:1]
        return tokens[1:] if has_two_starts else tokens

    def _answer(
        self, prompt: list[int], limit: int, sampler: Sampler, on_token: Callable[[], None]
    ) -> Closable[int, None, None]:
        try:
            cache = self._idle.pop()
        except IndexError:
            cache = Cache()
        try:
            cache.rewind(prompt)
            fresh = prompt[len(cache.tokens) :]
            for _ in range(limit):
                token = sampler.choose(self._decoder.extend(cache, fresh))
                if token in self._ends:
                    return
                on_token()
                yield token
                fresh = [token]
        finally:
            self._idle.append(cache)

    def _pieces(
        self, answer: Closable[int, None, None], before: list[int], stops: list[str]
    ) -> Closable[str, None, None]:
        with closing(answer):
            pieces: Iterator[str] = decoded(answer, self._tokenizer.decode, before)
            yield from until(pieces, stops) if stops else pieces


def _stop_strings(stop: str | Sequence[str] | None) -> list[str]:
    stops = [] if stop is None else list(stop) if isinstance(stop, list | tuple) else [stop]
    if not all(isinstance(text, str) and text for text in stops):
        raise InputError(f"stop must be a string or a list of strings, none of them empty, not {stop!r}.")
    return [str(text) for text in stops]
