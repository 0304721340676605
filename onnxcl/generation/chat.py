"""A folder's chat template, which turns messages into a prompt as transformers does."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateSyntaxError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from onnxcl.errors import InputError, ModelError
from onnxcl.generation.folder import Folder


class ChatTemplate:
    """A template is a stranger's program, so it runs in Jinja's sandbox and sees only plain data."""

    def __init__(self, folder: Folder) -> None:
        if (source := template_source(folder)) is None:
            raise ModelError(
                f"'{folder.path}' has no chat template, in chat_template.jinja or tokenizer_config.json. "
                "Give it a text to continue instead of a chat."
            )
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
        )
        sandbox.filters["tojson"] = _to_json
        names = {"raise_exception": _refuse, "strftime_now": _now, "tools": None, "documents": None}
        try:
            self._template = sandbox.from_string(source, names | folder.special_tokens())
        except TemplateSyntaxError as error:
            raise ModelError(f"The chat template is invalid in line {error.lineno}: {error.message}") from None

    def render(self, messages: Sequence[Mapping[str, Any]]) -> str:
        for message in messages:
            if not isinstance(message, Mapping) or message.get("role") is None or message.get("content") is None:
                raise InputError(f'A message is like {{"role": "user", "content": "Hi"}}, not {message!r}.')
        try:
            plain = json.loads(json.dumps(list(map(dict, messages))))
        except (TypeError, ValueError) as error:
            raise InputError(f"Messages may hold only what JSON can: {error}.") from None
        try:
            return self._template.render(messages=plain, add_generation_prompt=True)
        except SecurityError as error:
            raise ModelError(f"The chat template does what is not allowed: {error}") from None
        except Exception as error:
            raise InputError(f"The chat template does not take these messages: {error}") from None


def template_source(folder: Folder) -> str | None:
    source = folder.text("chat_template.jinja") or folder.tokenizer_settings.get("chat_template")
    if isinstance(source, list):
        source = next((x.get("template") for x in source if isinstance(x, dict) and x.get("name") == "default"), None)
    return source if isinstance(source, str) and source else None


class _GenerationTag(Extension):
    """`{% generation %}` marks the answers for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own sorts the keys, and escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _now(format: str) -> str:
    return datetime.now().strftime(format)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
