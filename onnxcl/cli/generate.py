"""`onnxcl generate`."""

import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from onnxcl.cli import options
from onnxcl.cli.options import option
from onnxcl.cli.terminal import notify, show
from onnxcl.errors import InputError, harmless
from onnxcl.keyword_groups import ungrouped

if TYPE_CHECKING:
    from onnxcl.generation.generator import Generator, Prompt


@dataclass(frozen=True)
class Sampling:
    """As `Generator.stream` takes them. The folder has the defaults."""

    max_tokens: Annotated[int | None, option("--max-tokens", "N", "The longest answer.")] = None
    temperature: Annotated[float | None, option("--temperature", "T", "0 always takes the likeliest token.")] = None
    top_k: Annotated[int | None, option("--top-k", "N", "Draw from the N likeliest tokens.")] = None
    top_p: Annotated[float | None, option("--top-p", "P", "Draw from the likeliest tokens that add up to P.")] = None
    repetition_penalty: Annotated[
        float | None, option("--repetition-penalty", "X", "Above 1, earlier tokens become less likely.")
    ] = None
    stop: Annotated[list[str] | None, option("--stop", "TEXT", "End the answer before this text. Repeatable.")] = None
    seed: Annotated[int | None, option("--seed", "N", "Make the draws repeatable.")] = None


@ungrouped
def generate(
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="A language model in ONNX, with its tokenizer.")],
    prompt: Annotated[str | None, typer.Argument(metavar="[PROMPT]", help="Without one, it is a chat.")] = None,
    *,
    file: Annotated[str | None, option("--file", "NAME", "Which of the folder's ONNX files.")] = None,
    system: Annotated[str | None, option("--system", "TEXT", "A system message to begin with.")] = None,
    raw: Annotated[bool, option("--raw", None, "Continue the prompt as it is, without the chat template.")] = False,
    sampling: Sampling,
    session: options.Session,
) -> None:
    """Answer a prompt with a language model, or chat with it."""
    from onnxcl.generation.chat import ChatTemplate, template_source
    from onnxcl.generation.folder import Folder
    from onnxcl.generation.generator import Generator

    if raw and (prompt is None or system is not None):
        raise InputError("--raw continues a prompt as it is, so it needs one and takes no --system.")
    if prompt == "":
        raise InputError("The prompt is empty. Leave it out for a chat.")
    parts = Folder(folder, file)
    if prompt is None or system is not None:
        ChatTemplate(parts)  # fails now, and not after the model has loaded and a question has been typed
    messages = [] if system is None else [{"role": "system", "content": system}]
    with Generator(folder, file, **session.keywords()) as generator:
        if prompt is not None:
            is_text = raw or template_source(parts) is None
            _answer(generator, prompt if is_text else [*messages, {"role": "user", "content": prompt}], sampling, [])
            return
        for question in _questions():
            messages.append({"role": "user", "content": question})
            pieces: list[str] = []
            with suppress(KeyboardInterrupt):
                _answer(generator, messages, sampling, pieces)
            messages.append({"role": "assistant", "content": "".join(pieces)})


def _questions() -> Iterator[str]:
    if is_typed := sys.stdin.isatty():
        notify(f"Ctrl-C ends an answer, and {'Ctrl-Z' if sys.platform == 'win32' else 'Ctrl-D'} ends the chat.")
    while True:
        if is_typed:
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if question := line.removeprefix("\N{BYTE ORDER MARK}").strip():
            yield question


def _answer(generator: "Generator", prompt: "Prompt", sampling: Sampling, pieces: list[str]) -> None:
    """Show the answer as it comes, and add it to `pieces`, which outlive a Ctrl-C."""
    times = [time.perf_counter()]
    stream = generator.stream(prompt, **vars(sampling), _on_token=lambda: times.append(time.perf_counter()))
    try:
        with closing(stream):
            for piece in stream:
                pieces.append(piece)
                print("\t".join(map(harmless, piece.split("\t"))), end="", flush=True)  # programs are indented
    finally:
        show()
    notify(_speed([later - earlier for earlier, later in pairwise(times)]))


def _speed(waits: list[float]) -> str:
    if not waits:
        return "The model ended its answer at once."
    # The median leaves out compiling, which the second token may wait for too.
    rate = 1 / statistics.median(waits[1:] or waits)
    return f"Tokens: {len(waits)}, at {rate:.1f} tokens a second. The first took {waits[0]:.2f} s."
