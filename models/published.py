"""Published models for the benchmark, fetched from Hugging Face by name, and inputs for them."""

import json
from pathlib import Path

import numpy as np
import onnx

from onnxcl.errors import InputError, ModelError
from onnxcl.graph.dtypes import Data
from onnxcl.models.bert import bert_feed

_VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
_SPEECH = "ðə fˈɛɹi lˈiːvz ðə hˈɑːɹbɚɹ æt hˈæf pˈæst sˈɪks."  # The ferry leaves the harbour at half past six.


def fetch(repository: str, name: str) -> Path:
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise ModelError(f"Fetching {repository} needs huggingface_hub. Run `pip install huggingface_hub`.") from None
    try:
        return Path(hf_hub_download(repository, name))
    except Exception as error:  # the kinds differ with its HTTP client
        raise ModelError(
            f"Cannot fetch {name} of {repository} from Hugging Face ({type(error).__name__}). Check the network, or "
            "set HF_HOME to a cache that has it."
        ) from error


def minilm(file: str = "model") -> onnx.ModelProto:
    return onnx.load(fetch("Xenova/all-MiniLM-L6-v2", f"onnx/{file}.onnx"))


def minilm_feed(batch: int, tokens: int) -> dict[str, Data]:
    return {**bert_feed(batch, tokens), "token_type_ids": np.zeros((batch, tokens), np.int64)}


def piper() -> onnx.ModelProto:
    return onnx.load(fetch(*_VOICE))


def piper_feed(batch: int) -> dict[str, Data]:
    """Both noise scales are 0, so that every runtime must say the same."""
    if batch != 1:
        raise InputError("The voice says one sentence at a time. Leave --batch out.")
    table = json.loads(fetch(_VOICE[0], f"{_VOICE[1]}.json").read_bytes())["phoneme_id_map"]
    ids = [table[sign][0] for sign in "_".join(f"^{_SPEECH}$")]
    return {
        "input": np.array([ids], np.int64),
        "input_lengths": np.array([len(ids)], np.int64),
        "scales": np.array([0, 1, 0], np.float32),
    }
