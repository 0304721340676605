"""Published models, fetched by name. The clients belong to the `slow` extra, so they are imported when called."""

import numpy as np
import onnxruntime

MINILM = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "The ferry leaves the harbour at half past six, unless the fog is too thick.",
    "How do I convert a Keras model to ONNX?",
    "Bread needs only flour, water, salt and time.",
    "Yes.",
]


def fetch(repository, name):
    from huggingface_hub import hf_hub_download

    return hf_hub_download(repository, name)


def fetch_voice():
    """The voice's path. Its configuration lies beside it, where piper looks."""
    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    fetch("rhasspy/piper-voices", f"{name}.json")
    return fetch("rhasspy/piper-voices", name)


def tokenize(sentences):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(fetch(MINILM, "tokenizer.json"))
    tokenizer.enable_padding()
    rows = tokenizer.encode_batch(sentences)
    return {
        "input_ids": np.int64([row.ids for row in rows]),
        "attention_mask": np.int64([row.attention_mask for row in rows]),
        "token_type_ids": np.int64([row.type_ids for row in rows]),
    }


def open_onnxruntime(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
