"""A seeded decoder in PyTorch at its best: a static cache, fused projections, and on a GPU a CUDA graph for a call."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy as np
import onnx
import torch
from torch import Tensor
from torch.nn import functional

from onnxcl.bench.contest import fastest
from onnxcl.bench.contestant import Conditions, Contestant, Unavailable
from onnxcl.bench.decoding import answer, decoding
from onnxcl.bench.peers.torch.peer import HALVES, as_array, capture, device_name, prepare
from onnxcl.bench.peers.torch.program import as_tensor
from onnxcl.bench.text import Text
from onnxcl.bench.workload import Workload
from onnxcl.graph.dtypes import Data
from onnxcl.models.decoders import EPSILON

_ALIGNMENT = 16  # tokens. The fused kernels would otherwise pad the mask in every layer
# From one token's queries (KV heads, group, head size), the whole cache's keys and values, and a mask to add.
Attention = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


def _grouped(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    heads = queries.reshape(1, -1, 1, queries.shape[-1])
    return functional.scaled_dot_product_attention(heads, keys[None], values[None], mask[None], enable_gqa=True)


def _as_rows(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    return functional.scaled_dot_product_attention(queries[None], keys[None], values[None], mask[None])


def _by_products(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    scores = torch.baddbmm(mask, queries, keys.mT, alpha=1 / math.sqrt(queries.shape[-1]))
    return torch.bmm(scores.softmax(-1), values)


# Which of PyTorch's fused kernels take both a mask and groups differs from release to release.
ATTENTIONS: dict[str, Attention] = {
    "fused attention with enable_gqa": _grouped,
    "fused attention on each group's heads as rows": _as_rows,
    "attention by batched products": _by_products,
}


def enter(workload: Workload, conditions: Conditions) -> list[Contestant]:
    text = workload.text
    assert text is not None
    if text.sizes is None or any(node.op_type == "MatMulNBits" for node in workload.model.graph.node):
        raise Unavailable("it runs only the built-in decoders with float weights")
    device = prepare(conditions)
    is_half = any(x.dtype == np.float16 for x in text.empty_cache.values())
    floats = HALVES.get(conditions.precision, torch.float16 if is_half else torch.float32)
    weights = Weights(workload.model, device, floats, keeps=True)

    def contestant(way: str) -> Contestant:
        decoder = Decoder(weights, text, ATTENTIONS[way])
        if device.type == "cuda":
            decoder.capture(1 if text.forced else len(text.prompt))
        setup = f"static cache, {'CUDA graph' if device.type == 'cuda' else 'eager'}, {way}"
        return decoding("pytorch", device_name(device), setup, decoder, text)

    return fastest(partial(contestant, way) for way in (ATTENTIONS if text.forced else list(ATTENTIONS)[:1]))


def expected_answer(workload: Workload, conditions: Conditions) -> list[Data]:
    """In float32 throughout, with each matrix widened only while it is in use."""
    assert workload.text is not None
    device = prepare(conditions)
    weights = Weights(workload.model, device, torch.float32, keeps=False)
    found = answer(Decoder(weights, workload.text, _by_products), workload.text)
    del weights
    torch.cuda.empty_cache()
    return found


class Weights:
    def __init__(self, model: onnx.ModelProto, device: torch.device, floats: torch.dtype, *, keeps: bool) -> None:
        self.device, self.floats = device, floats
        self._stored = {x.name: as_tensor(onnx.numpy_helper.to_array(x)).to(device) for x in model.graph.initializer}
        # Not a method, whose cache would hold the weights in a circle of references until the next collection.
        matrix = partial(_matrix, self._stored, floats)
        self.matrix: Callable[..., Tensor] = cache(matrix) if keeps else matrix

    def __getitem__(self, name: str) -> Tensor:
        return self._stored[name].to(self.floats)


def _matrix(stored: dict[str, Tensor], floats: torch.dtype, *layers: str) -> Tensor:
    """The layers' weights as one matrix of (outputs, inputs)."""
    parts = []
    for name in (f"{layer}.MatMul.weight" for layer in layers):
        if name in stored:
            parts.append(stored[name].T.to(floats))
        else:
            packed, scales = stored[f"{name}_Q4"], stored[f"{name}_scales"]
            nibbles = torch.stack([packed & 15, packed >> 4], -1).flatten(2)
            parts.append(nibbles.to(floats).sub_(8).mul_(scales.to(floats)[..., None]).flatten(1))
    return torch.cat(parts).contiguous()


class Decoder:
    """It takes several tokens at once only into an empty cache."""

    def __init__(self, weights: Weights, text: Text, attention: Attention) -> None:
        assert text.sizes is not None
        self._weights, self._sizes, self._attention = weights, text.sizes, attention
        sizes, device = text.sizes, weights.device
        capacity = math.ceil(text.capacity / _ALIGNMENT) * _ALIGNMENT
        shape = (sizes.layers, 2, sizes.kv_heads, capacity, sizes.head_size)
        self._cache = torch.zeros(shape, dtype=weights.floats, device=device)
        self._places = torch.arange(capacity, device=device)
        cos, sin = weights["cos_cache"], weights["sin_cache"]
        self._cos, self._sin = torch.cat([cos, cos], 1), torch.cat([-sin, sin], 1)
        # A graph reads and writes fixed addresses, so the length lives on the device too.
        self._length = torch.zeros(1, dtype=torch.int64, device=device)
        self._tokens = torch.zeros(len(text.prompt), dtype=torch.int64, device=device)
        self._replays: dict[int, Callable[[], tuple[Tensor, Tensor]]] = {}
        self._logits = torch.empty(0)

    def capture(self, count: int) -> None:
        """Make a CUDA graph of the calls with so many tokens."""
        self._replays[count] = capture(partial(self._forward, count))
        self.rewind(0)  # warming up has moved it on

    def feed(self, tokens: Sequence[int]) -> int:
        count = len(tokens)
        if count == 1:
            self._tokens[:1].fill_(tokens[0])  # a launch, which is quicker than a copy
        else:
            self._tokens[:count].copy_(torch.tensor(tokens))
        self._logits, chosen = self._replays[count]() if count in self._replays else self._forward(count)
        return int(chosen.item())

    def logits(self) -> Data:
        return np.array(as_array(self._logits))

    def rewind(self, length: int) -> None:
        self._length.fill_(length)

    def _forward(self, count: int) -> tuple[Tensor, Tensor]:
        weights, sizes = self._weights, self._sizes
        positions = self._places[:count] + self._length if count == 1 else self._places[:count]
        angles = self._cos.index_select(0, positions)[:, None], self._sin.index_select(0, positions)[:, None]
        mask = torch.zeros_like(self._places, dtype=weights.floats).masked_fill_(self._places > self._length, -math.inf)
        table = weights.matrix("lm_head") if sizes.is_tied else weights["model.embed_tokens.weight"]
        x = table.index_select(0, self._tokens[:count])
        for layer in range(sizes.layers):
            name = f"model.layers.{layer}"
            bias = weights[f"{name}.attn.qkv_proj.Add.bias"] if sizes.has_bias else None
            normalized = self._normalize(x, f"{name}.input_layernorm")
            packed = functional.linear(normalized, weights.matrix(f"{name}.attn.qkv_proj"), bias)
            attended = self._attend(layer, packed, positions, *angles, mask[None, None])
            x.addmm_(attended, weights.matrix(f"{name}.attn.o_proj").T)
            normalized = self._normalize(x, f"{name}.post_attention_layernorm")
            both = weights.matrix(f"{name}.mlp.gate_proj", f"{name}.mlp.up_proj")
            gate, up = functional.linear(normalized, both).chunk(2, 1)
            x.addmm_(functional.silu(gate) * up, weights.matrix(f"{name}.mlp.down_proj").T)
        normalized = self._normalize(x, f"model.layers.{sizes.layers}.final_norm_layernorm")
        logits = functional.linear(normalized, weights.matrix("lm_head"))[-1]
        self._length.add_(count)
        return logits, logits.argmax()

    def _attend(self, layer: int, packed: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, mask: Tensor) -> Tensor:
        sizes, count = self._sizes, len(packed)
        heads = packed.view(count, -1, sizes.head_size)
        unturned, values = heads.split([sizes.heads + sizes.kv_heads, sizes.kv_heads], 1)
        turned = torch.addcmul(unturned * cos, unturned.roll(sizes.head_size // 2, 2), sin)
        queries, keys = turned.transpose(0, 1).split([sizes.heads, sizes.kv_heads])
        all_keys, all_values = self._cache[layer]
        all_keys.index_copy_(1, positions, keys)
        all_values.index_copy_(1, positions, values.transpose(0, 1))
        if count == 1:
            groups = queries.reshape(sizes.kv_heads, -1, sizes.head_size)
            return self._attention(groups, all_keys, all_values, mask).reshape(1, -1)
        found = functional.scaled_dot_product_attention(
            queries[None], all_keys[None, :, :count], all_values[None, :, :count], is_causal=True, enable_gqa=True
        )
        return found[0].transpose(0, 1).reshape(count, -1)

    def _normalize(self, x: Tensor, name: str) -> Tensor:
        return functional.rms_norm(x, x.shape[-1:], self._weights[f"{name}.weight"], EPSILON)
