"""The folder of a tiny seeded language model, and what onnxruntime generates from it."""

import json
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto
from onnx.helper import make_graph, make_model, make_opsetid, make_tensor_value_info
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from tests.published.decoder import Exporter

WIDTH, CONTEXT = 16, 320
SPECIAL = ["<s>", "</s>", "<user>", "<assistant>", "<system>"]
WORDS = [*"abcdefghijklmnopqrstuvwxyz", "é", "\t", "\x1b"]
VOCABULARY = [*SPECIAL, "▁", *WORDS, *(f"▁{word}" for word in WORDS)]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
CACHE = {f"past_key_values.0.{part}": f"present.0.{part}" for part in ("key", "value")}


def tokenizer():
    """Like Llama 2's: a space is part of the next token, and a text begins with <s>."""
    vocabulary = {token: n for n, token in enumerate(VOCABULARY)}
    result = Tokenizer(models.BPE(vocabulary, [("▁", word) for word in WORDS]))
    result.add_special_tokens(SPECIAL)
    result.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    result.decoder = decoders.Metaspace(prepend_scheme="first")
    result.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return result


@cache
def decoder():
    """One head of causal attention. It never says a special token, so an answer ends only where a test ends it."""
    e = Exporter()
    op, (past_key, past_value) = e.op, CACHE
    x = op("Gather", e.weight(len(VOCABULARY), WIDTH, scale=1), "input_ids")
    x = op("Unsqueeze", op("Add", x, op("Gather", e.weight(CONTEXT, WIDTH, scale=1), "position_ids")), [1])
    key = op("Concat", past_key, op("Neg", x), outputs=[CACHE[past_key]], axis=2)
    value = op("Concat", past_value, op("Sin", x), outputs=[CACHE[past_value]], axis=2)
    is_later = op("Greater", op("Range", 0, e.size(key, 2), 1), op("Unsqueeze", "position_ids", [1, 3]))
    is_padding = op("Equal", op("Unsqueeze", "attention_mask", [1, 2]), 0)
    scores = op("Where", op("Or", is_later, is_padding), -1e9, op("MatMul", x, op("Transpose", key, perm=[0, 1, 3, 2])))
    y = op("Squeeze", op("MatMul", op("Softmax", scores, axis=-1), value), [1])
    bias = e.stored(np.float32([-100 * (token in SPECIAL) for token in VOCABULARY]))
    op("Add", op("MatMul", y, e.weight(WIDTH, len(VOCABULARY), scale=1)), bias, outputs=["logits"])
    inputs = [
        make_tensor_value_info("input_ids", TensorProto.INT64, ["batch", "sequence"]),
        make_tensor_value_info("attention_mask", TensorProto.INT64, ["batch", "total"]),
        make_tensor_value_info("position_ids", TensorProto.INT64, ["batch", "sequence"]),
        *(make_tensor_value_info(name, TensorProto.FLOAT, ["batch", 1, "past", "head_size"]) for name in CACHE),
    ]
    outputs = [make_tensor_value_info(name, TensorProto.FLOAT, None) for name in ("logits", *CACHE.values())]
    graph = make_graph(e.nodes, "tiny", inputs, outputs, e.weights)
    return make_model(graph, opset_imports=[make_opsetid("", 14)], ir_version=8)


def make_folder(path, file="model.onnx", model=None, **settings):
    """Each of `settings` becomes a JSON file, unless it is None."""
    (folder := Path(path)).joinpath(file).parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model or decoder(), folder / file)
    tokenizer().save(str(folder / "tokenizer.json"))
    usual = {
        "config": {"head_dim": WIDTH, "max_position_embeddings": CONTEXT},
        "tokenizer_config": {"bos_token": {"content": "<s>"}, "eos_token": "</s>", "chat_template": TEMPLATE},
    }
    for name, content in (usual | settings).items():
        if content is not None:
            (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


@cache
def _reference():
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(decoder().SerializeToString(), options)


def expected_tokens(text, count):
    """The tokens of `text`, and the likeliest ones after it. Each is computed from the start, without a cache."""
    tokens = tokenizer().encode(text, add_special_tokens=False).ids
    empty = dict.fromkeys(CACHE, np.zeros((1, 1, 0, WIDTH), np.float32))
    for _ in range(count):
        ids = np.int64([tokens])
        feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.int64([range(len(tokens))])}
        tokens.append(int(_reference().run(["logits"], feed | empty)[0][0, -1].argmax()))
    return tokens[:-count], tokens[-count:]


def continuation(text, count):
    prompt, answer = expected_tokens(f"<s> {text}", count)
    return tokenizer().decode(prompt + answer).removeprefix(tokenizer().decode(prompt))


def reply(chat, count):
    return tokenizer().decode(expected_tokens(f"<s>{chat}<assistant>", count)[1])
