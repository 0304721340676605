"""A language model as a benchmark's case: its file, its ports, and the tokens that every contestant gets."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from onnxcl.errors import InputError, ModelError
from onnxcl.graph.dtypes import Data
from onnxcl.importer.model import read_proto
from onnxcl.importer.protos import required_inputs
from onnxcl.models.decoders import DECODERS, Sizes, decoder

NEXT_TOKEN = "next_token"
TIMED_TOKENS = 16  # in a call
_FORCED_TOKENS = 3
_PAST, _PRESENT = "past_key_values.", "present."
_PER_CALL = ("input_ids", "attention_mask", "position_ids")
_READ_ONE_ROW = ("Gather", "GatherBlockQuantized", "GroupQueryAttention", "RotaryEmbedding")
_EXPORT = "Export it with its KV cache, by optimum or by onnxruntime-genai's builder."


@dataclass(frozen=True)
class Text:
    prompt: Sequence[int]
    forced: Sequence[int]  # after the prompt, to check the answers. There are none if the prompt is what is timed
    empty_cache: Mapping[str, Data]
    presents: Mapping[str, str]  # the output that follows each input of the cache
    per_call: Mapping[str, np.dtype]  # the other inputs
    sizes: Sizes | None  # of a seeded decoder

    @property
    def capacity(self) -> int:
        """The most tokens that the cache will hold."""
        return len(self.prompt) + (1 + TIMED_TOKENS if self.forced else 0)

    def feed(self, tokens: Sequence[int], past: int) -> dict[str, Data]:
        """The inputs besides the cache, which holds `past` tokens."""
        total = past + len(tokens)
        feed = {"input_ids": np.array([tokens], self.per_call["input_ids"])}
        if "attention_mask" in self.per_call:
            feed["attention_mask"] = np.ones((1, total), self.per_call["attention_mask"])
        if "position_ids" in self.per_call:
            feed["position_ids"] = np.arange(past, total, dtype=self.per_call["position_ids"])[None]
        return feed

    def zeroed_cache(self, length: int) -> dict[str, Data]:
        return {name: np.zeros((*x.shape[:2], length, x.shape[3]), x.dtype) for name, x in self.empty_cache.items()}

    def timed_feed(self) -> dict[str, Data]:
        """Inputs with the shapes of a timed call's."""
        tokens, past = (self.forced[:1], len(self.prompt)) if self.forced else (self.prompt, 0)
        return self.feed(tokens, past) | self.zeroed_cache(past)


def load_decoder(name: str) -> onnx.ModelProto:
    """A seeded decoder, a file or a folder's. It also gives the likeliest token, so that all pick it on the device."""
    model = decoder(*DECODERS[name]) if name in DECODERS else read_proto(decoder_file(Path(name)))
    graph = model.graph
    if not any(port.name == "logits" for port in graph.output):
        raise ModelError(f"{name!r} is no language model: it has no output 'logits'. {_EXPORT}")
    place, row = f"{NEXT_TOKEN}/place", f"{NEXT_TOKEN}/logits"
    graph.initializer.append(numpy_helper.from_array(np.array(-1, np.int64), place))
    graph.node.append(helper.make_node("Gather", ["logits", place], [row], axis=1))
    graph.node.append(helper.make_node("ArgMax", [row], [NEXT_TOKEN], axis=1, keepdims=0))
    graph.output.append(helper.make_tensor_value_info(NEXT_TOKEN, TensorProto.INT64, [None]))
    return model


def decoder_file(path: Path) -> Path:
    if not path.is_dir():
        return path
    files = sorted([*path.glob("*.onnx"), *path.glob("onnx/*.onnx")])
    if len(files) != 1:
        advice = f"Name one, such as '{files[0]}'." if files else _EXPORT
        raise ModelError(f"'{path}' holds {len(files) or 'no'} ONNX files. {advice}")
    return files[0]


def make_text(name: str, model: onnx.ModelProto, length: int, times_tokens: bool) -> Text:
    inputs, outputs = {x.name: x for x in required_inputs(model)}, {x.name: x for x in model.graph.output}
    presents = {past: _PRESENT + past.removeprefix(_PAST) for past in inputs if past.startswith(_PAST)}
    if not presents or "input_ids" not in inputs or not outputs.keys() >= set(presents.values()):
        raise ModelError(f"{name!r} lacks 'input_ids', '{_PAST}0.key' or '{_PRESENT}0.key' and their like. {_EXPORT}")
    if unknown := [x for x in inputs if x not in presents and x not in _PER_CALL]:
        raise ModelError(f"{name!r} has an input {unknown[0]!r}, which the benchmark cannot fill. {_EXPORT}")
    vocabulary = _sizes(outputs["logits"])[-1:] or [0]
    tokens = np.random.default_rng(0).integers(vocabulary[0] or 256, size=length + _FORCED_TOKENS).tolist()
    text = Text(
        tokens[:length],
        tokens[length:] if times_tokens else [],
        {past: _empty(inputs[past], model.graph) for past in presents},
        presents,
        {x: _dtype(port) for x, port in inputs.items() if x in _PER_CALL},
        DECODERS[name][0] if name in DECODERS else None,
    )
    needed = text.capacity
    for table in model.graph.initializer:
        if table.name == "cos_cache" and needed > table.dims[0]:
            raise InputError(f"{name!r} has {table.dims[0]} positions, and this case needs {needed}. Ask for fewer.")
    return text


def weight_bytes(graph: onnx.GraphProto) -> int:
    """What a token reads. A table of embeddings or angles does not count, unless a product reads all of it."""
    read = {name for node in graph.node if node.op_type not in _READ_ONE_ROW for name in node.input}
    weights = (x for x in graph.initializer if x.name in read)
    return sum(math.prod(x.dims) * helper.tensor_dtype_to_np_dtype(x.data_type).itemsize for x in weights)


def _empty(past: onnx.ValueInfoProto, graph: onnx.GraphProto) -> Data:
    match _sizes(past):
        case [_, heads, 0, declared] if heads and (head_size := declared or _head_size(past.name, graph)):
            return np.zeros((1, heads, 0, head_size), _dtype(past))
    raise ModelError(f"{past.name!r} must be (batch, heads, length, head size), with only the length open. {_EXPORT}")


def _head_size(past: str, graph: onnx.GraphProto) -> int:
    """onnxruntime-genai's builder leaves it open in the cache, but declares the width of the attention's result."""
    for node in graph.node:
        if node.op_type == "GroupQueryAttention" and past in node.input:
            widths = [size for x in graph.value_info if x.name == node.output[0] for size in _sizes(x)[-1:]]
            return sum(widths[:1]) // int(helper.get_node_attr_value(node, "num_heads"))
    return 0


def _sizes(value: onnx.ValueInfoProto) -> list[int]:
    """With 0 for an open one."""
    return [axis.dim_value for axis in value.type.tensor_type.shape.dim]


def _dtype(value: onnx.ValueInfoProto) -> np.dtype:
    return helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
