"""A language model's folder, as the Hugging Face hub, optimum and onnxruntime-genai lay it out."""

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxcl.errors import InputError, ModelError, UnsupportedError, abridged, check_the_path

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_USUAL_FILES = ("model.onnx", "onnx/model.onnx", "decoder_model_merged.onnx", "onnx/decoder_model_merged.onnx")
_INSTALL = "Install it with: pip install 'onnxcl[text]'"
_SHORT_CONTEXTS = {"phi3": 4096, "phimoe": 4096, "phi3small": 8192}  # genai_config.json does not say them


class Folder:
    """The chosen model, and the parts that lie beside it or above it."""

    def __init__(self, path: str | os.PathLike[str], file: str | os.PathLike[str] | None) -> None:
        self.path = root = Path(path).absolute()
        if root.is_file():
            raise InputError(f"'{path}' is a file. Pass its folder, and choose the model with file={root.name!r}.")
        if not root.is_dir():
            raise InputError(f"There is no folder '{path}'. {check_the_path()} onnxcl downloads no models.")
        self.model = _choose_model(root, file)
        top = root.parent if root.name == "onnx" else root
        self._places = [self.model.parent, *(x for x in self.model.parents if x.is_relative_to(top)), root]

        config, genai = self.settings("config.json"), self.settings("genai_config.json")
        model, generation = genai.get("model", {}), self.settings("generation_config.json")
        if config.get("is_encoder_decoder") or "encoder" in model:
            raise UnsupportedError(
                f"'{path}' holds an encoder and a decoder, and only a decoder by itself can generate text. "
                "Run its models with InferenceSession."
            )
        facts = config | config.get("text_config", {}) | model | model.get("decoder", {})
        self.tokenizer_settings = self.settings("special_tokens_map.json") | self.settings("tokenizer_config.json")
        self.defaults: dict[str, Any] = generation | genai.get("search", {})
        self.heads: int | None = _first(facts, "num_key_value_heads", "num_attention_heads")
        self.head_size: int | None = _first(facts, "head_size", "head_dim")
        self.context = _context(facts | self.tokenizer_settings)
        ends = (facts | generation).get("eos_token_id", [])
        self.end_tokens: list[int] = ends if isinstance(ends, list) else [ends]

    def text(self, name: str) -> str | None:
        path = next((place / name for place in self._places if (place / name).is_file()), None)
        return None if path is None else _read(path)

    def settings(self, name: str) -> dict[str, Any]:
        return _parse(self.text(name), name)

    def special_tokens(self) -> dict[str, str]:
        """Such as `bos_token`, by name."""
        given = {name: x for name, x in self.tokenizer_settings.items() if name.endswith("_token")}
        texts = {name: x.get("content") if isinstance(x, dict) else x for name, x in given.items()}
        return {name: x for name, x in texts.items() if isinstance(x, str)}

    def tokenizer(self) -> "Tokenizer":
        try:
            from tokenizers import Tokenizer, __version__
        except ModuleNotFoundError:
            raise UnsupportedError(f"Text needs tokenizers. {_INSTALL}") from None
        if not __version__.startswith("0."):
            raise UnsupportedError(f"Text needs a tokenizers before 1.0, and this one is {__version__}. {_INSTALL}")
        if (text := self.text("tokenizer.json")) is None:
            raise ModelError(f"'{self.path}' has no tokenizer.json. Copy it from the model that was exported.")
        try:
            tokenizer = Tokenizer.from_str(text)
        except Exception as error:  # the library has no class of its own
            raise ModelError(f"tokenizer.json is damaged ({error}). Download it again.") from None
        tokenizer.no_truncation()  # both may be left over from training
        tokenizer.no_padding()
        return tokenizer


def _choose_model(root: Path, file: str | os.PathLike[str] | None) -> Path:
    wanted = [file, Path("onnx", file)] if file is not None else list(_USUAL_FILES)
    if file is None and (genai := root / "genai_config.json").is_file():
        decoder = _parse(_read(genai), genai.name).get("model", {}).get("decoder", {})
        wanted.insert(0, decoder.get("filename", "model.onnx"))
    for name in wanted:
        if (root / name).is_file():
            return root / name
    found = [path for pattern in ("*.onnx", "*/*.onnx", "*/*/*.onnx") for path in sorted(root.glob(pattern))]
    if not found:
        raise ModelError(f"'{root}' has no .onnx file. Export the model with optimum, or download its ONNX files.")
    matching = [path for path in found if file is None or path.name == os.fspath(file)]
    if len(matching) == 1:
        return matching[0]
    problem = "has several models" if matching else f"has no model '{file}'"
    names = abridged([path.relative_to(root).as_posix() for path in matching or found], 20)
    raise InputError(f"'{root}' {problem}. Choose one of these with file= or --file: {names}.")


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeError:
        raise ModelError(f"'{path}' is not UTF-8 text. Save it as UTF-8.") from None


def _parse(text: str | None, name: str) -> dict[str, Any]:
    """Without the nulls, which stand for what is not set."""
    try:
        settings = json.loads("{}" if text is None else text)
    except ValueError as error:
        raise ModelError(f"{name} is not valid JSON ({error}). Mend it, or download it again.") from None
    if not isinstance(settings, dict):
        raise ModelError(f"{name} must hold a JSON object. Mend it, or download it again.")
    return {key: value for key, value in settings.items() if value is not None}


def _context(facts: dict[str, Any]) -> int | None:
    whole = _first(facts, "context_length", "max_position_embeddings", "n_positions", "max_seq_len", "model_max_length")
    # Beyond its short context, a model with LongRoPE encodes every position anew, so that its cache would be wrong.
    short = _first(facts, "original_max_position_embeddings") or _SHORT_CONTEXTS.get(str(facts.get("type")))
    return min(filter(None, (whole, short)), default=None)


def _first(facts: dict[str, Any], *names: str) -> int | None:
    return next((facts[name] for name in names if isinstance(facts.get(name), int) and facts[name] > 0), None)
