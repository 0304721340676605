"""Llama-style decoders with seeded weights, spelt as onnxruntime-genai's builder writes them."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from onnxcl.graph.dtypes import Data
from onnxcl.models.seeding import BIAS, SCALE, Recipe

EPSILON = 1e-5
_MICROSOFT = "com.microsoft"
_TOKENS = ("batch_size", "sequence_length")
# Drawing billions of weights takes minutes, so each tensor repeats a draw of its own. As this count is a prime, and
# larger than any vocabulary, no two rows or columns come out alike.
_MOST_DRAWN = 262_139
_NIBBLE_DEVIATION = math.sqrt(21.5)  # of the whole numbers from -8 to 7, around zero
_BRANCH_GAIN = 0.5


class Sizes(NamedTuple):
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_size: int
    hidden: int  # inside the MLP
    vocabulary: int
    positions: int = 8192
    rotary_base: float = 10_000
    is_tied: bool = True  # the head's weights are the embedding table too
    has_bias: bool = False  # on the queries, keys and values


class Format(NamedTuple):
    floats: int = TensorProto.FLOAT  # the type of activations, scales and unpacked weights
    block_size: int | None = None  # of 4-bit weights; None for float ones
    accuracy_level: int = 0


FLOAT32, FLOAT16 = Format(), Format(TensorProto.FLOAT16)
INT4_CPU, INT4_GPU = Format(TensorProto.FLOAT, 32, accuracy_level=4), Format(TensorProto.FLOAT16, 32)

SMOLLM2_135M = Sizes(30, 576, 9, 3, 64, 1536, 49152, rotary_base=100_000)
QWEN25_05B = Sizes(24, 896, 14, 2, 64, 4864, 151936, rotary_base=1_000_000, has_bias=True)
LLAMA32_1B = Sizes(16, 2048, 32, 8, 64, 8192, 128256, rotary_base=500_000)
LLAMA3_8B = Sizes(32, 4096, 32, 8, 128, 14336, 128256, rotary_base=500_000, is_tied=False)

DECODERS = {
    "smollm2-135m-fp32": (SMOLLM2_135M, FLOAT32),
    "smollm2-135m-int4": (SMOLLM2_135M, INT4_CPU),
    "qwen2.5-0.5b-fp16": (QWEN25_05B, FLOAT16),
    "llama3.2-1b-fp16": (LLAMA32_1B, FLOAT16),
    "llama3-8b-int4": (LLAMA3_8B, INT4_GPU),
}


def decoder(sizes: Sizes, form: Format = FLOAT32, seed: int = 0) -> onnx.ModelProto:
    """From "input_ids", "attention_mask" and "past_key_values.N.key" and ".value" to "logits" and "present.N.key"…"""
    opsets = [helper.make_opsetid("", 22), helper.make_opsetid(_MICROSOFT, 1)]
    model = helper.make_model(onnx.GraphProto(name="main_graph"), opset_imports=opsets, ir_version=10)
    _declare_ports(model.graph, sizes, form.floats)
    _Builder(model.graph, sizes, form, np.random.default_rng(seed)).build()
    return model


def _declare_ports(graph: onnx.GraphProto, sizes: Sizes, floats: int) -> None:
    port = helper.make_tensor_value_info
    graph.input.append(port("input_ids", TensorProto.INT64, _TOKENS))
    graph.input.append(port("attention_mask", TensorProto.INT64, ["batch_size", "total_sequence_length"]))
    graph.output.append(port("logits", floats, [*_TOKENS, sizes.vocabulary]))
    for ports, prefix, length in ((graph.input, "past_key_values", "past"), (graph.output, "present", "total")):
        shape: list[str | int] = ["batch_size", sizes.kv_heads, f"{length}_sequence_length", "kv_cache_dim"]
        for kind in ("key", "value"):
            ports.extend(port(f"{prefix}.{layer}.{kind}", floats, shape) for layer in range(sizes.layers))


class _Builder:
    def __init__(self, graph: onnx.GraphProto, sizes: Sizes, form: Format, rng: np.random.Generator) -> None:
        self._graph, self._sizes, self._form, self._rng = graph, sizes, form, rng
        self._floats = helper.tensor_dtype_to_np_dtype(form.floats)

    def build(self) -> None:
        sizes = self._sizes
        shared = [*self._lengths(), *self._rotary_tables()]
        head = self._matrix("lm_head", sizes.width, sizes.vocabulary)
        residual = self._embed(head)
        scale = self._vector("model.layers.0.input_layernorm.weight", SCALE, sizes.width)
        x = self._node(
            "SimplifiedLayerNormalization", [residual, scale], sizes.width, epsilon=EPSILON, axis=-1, stash_type=1
        )
        for layer in range(sizes.layers):
            attended = self._attend(layer, x, shared)
            x, residual = self._add_and_normalize(f"model.layers.{layer}.post_attention_layernorm", residual, attended)
            following = "input_layernorm" if layer + 1 < sizes.layers else "final_norm_layernorm"
            x, residual = self._add_and_normalize(
                f"model.layers.{layer + 1}.{following}", residual, self._mlp(layer, x)
            )
        del self._graph.node[-1].output[1:], self._graph.value_info[-1]  # nothing reads the last sum
        self._multiply(x, head, sizes.width, sizes.vocabulary)
        self._graph.node[-1].output[0] = "logits"
        del self._graph.value_info[-1]

    def _lengths(self) -> list[str]:
        """Each text's last position, and the length of the longest."""
        one = self._integers([1])
        last = self._node("Sub", [self._node("ReduceSum", ["attention_mask", one], keepdims=0), one])
        total = self._node("Gather", [self._node("Shape", ["attention_mask"]), self._integers(1)], axis=0)
        return [self._node("Cast", [x], to=TensorProto.INT32) for x in (last, total)]

    def _rotary_tables(self) -> list[str]:
        sizes = self._sizes
        frequencies = float(sizes.rotary_base) ** -(np.arange(0, sizes.head_size, 2) / sizes.head_size)
        angles = np.outer(np.arange(sizes.positions), frequencies)
        tables = {"cos_cache": np.cos(angles), "sin_cache": np.sin(angles)}
        return [self._weight(name, table.astype(self._floats), table.shape) for name, table in tables.items()]

    def _embed(self, head: Sequence[str]) -> str:
        sizes, block_size = self._sizes, self._form.block_size
        if not sizes.is_tied:
            values = self._draw(Recipe(0, 1 / math.sqrt(sizes.width)), sizes.vocabulary * sizes.width)
            table = self._weight("model.embed_tokens.weight", values, (sizes.vocabulary, sizes.width))
        elif block_size is None:
            table = self._node("Transpose", head, perm=[1, 0])
        else:
            packed, scales = head
            table = self._node("Reshape", [packed, self._integers([sizes.vocabulary, sizes.width // 2])])
            layout = {"bits": 4, "block_size": block_size, "gather_axis": 0, "quantize_axis": 1}
            inputs = [table, "input_ids", scales]
            return self._node("GatherBlockQuantized", inputs, sizes.width, domain=_MICROSOFT, **layout)
        return self._node("Gather", [table, "input_ids"], sizes.width)

    def _attend(self, layer: int, x: str, shared: Sequence[str]) -> str:
        sizes, name = self._sizes, f"model.layers.{layer}.attn"
        packed_width, joined_width = (sizes.heads + 2 * sizes.kv_heads) * sizes.head_size, sizes.heads * sizes.head_size
        packed = self._dense(f"{name}.qkv_proj", x, sizes.width, packed_width)
        if sizes.has_bias:
            bias = self._vector(f"{name}.qkv_proj.Add.bias", BIAS, packed_width)
            packed = self._node("Add", [packed, bias], packed_width)
        past = [f"past_key_values.{layer}.{kind}" for kind in ("key", "value")]
        joined = self._node(
            "GroupQueryAttention",
            [packed, "", "", *past, *shared, "", "", ""],
            joined_width,
            domain=_MICROSOFT,
            num_heads=sizes.heads,
            kv_num_heads=sizes.kv_heads,
            scale=1 / math.sqrt(sizes.head_size),
            local_window_size=-1,
            softcap=0.0,
            do_rotary=1,
            rotary_interleaved=0,
        )
        self._graph.node[-1].output.extend(f"present.{layer}.{kind}" for kind in ("key", "value"))
        return self._dense(f"{name}.o_proj", joined, joined_width, sizes.width, _BRANCH_GAIN)

    def _mlp(self, layer: int, x: str) -> str:
        name, width, hidden = f"model.layers.{layer}.mlp", self._sizes.width, self._sizes.hidden
        gate, up = (self._dense(f"{name}.{part}_proj", x, width, hidden) for part in ("gate", "up"))
        silu = self._node("Mul", [gate, self._node("Sigmoid", [gate], hidden)], hidden)
        return self._dense(f"{name}.down_proj", self._node("Mul", [silu, up], hidden), hidden, width, _BRANCH_GAIN)

    def _add_and_normalize(self, name: str, residual: str, branch: str) -> tuple[str, str]:
        """The normalised sum, and the sum."""
        width = self._sizes.width
        inputs = [residual, branch, self._vector(f"{name}.weight", SCALE, width)]
        normalized = self._node("SkipSimplifiedLayerNormalization", inputs, width, domain=_MICROSOFT, epsilon=EPSILON)
        node = self._graph.node[-1]
        node.output.extend(["", "", f"{node.name}/output_3"])
        self._declare(node.output[3], width)
        return normalized, node.output[3]

    def _dense(self, name: str, x: str, reads: int, writes: int, gain: float = 1) -> str:
        return self._multiply(x, self._matrix(name, reads, writes, gain), reads, writes)

    def _multiply(self, x: str, matrix: Sequence[str], reads: int, writes: int) -> str:
        form = self._form
        if form.block_size is None:
            return self._node("MatMul", [x, *matrix], writes)
        layout = {"K": reads, "N": writes, "bits": 4, "block_size": form.block_size}
        level = form.accuracy_level or None  # the builder leaves a 0 out
        return self._node("MatMulNBits", [x, *matrix], writes, domain=_MICROSOFT, accuracy_level=level, **layout)

    def _matrix(self, name: str, reads: int, writes: int, gain: float = 1) -> list[str]:
        """The weights, and then their scales if they are packed."""
        name, block_size, deviation = f"{name}.MatMul.weight", self._form.block_size, gain / math.sqrt(reads)
        if block_size is None:
            return [self._weight(name, self._draw(Recipe(0, deviation), reads * writes), (reads, writes))]
        shape = (writes, math.ceil(reads / block_size), block_size // 2)
        packed = self._rng.integers(256, size=min(math.prod(shape), _MOST_DRAWN), dtype=np.uint8)
        step = deviation / _NIBBLE_DEVIATION
        scales = self._draw(Recipe(step, step / 5), math.prod(shape[:2]))
        # The quantiser's scales have either sign too. With one, the nibbles' mean of -0.5 would drown the signal.
        scales = np.where(self._rng.random(len(scales)) < 0.5, scales, -scales)
        return [self._weight(f"{name}_Q4", packed, shape), self._weight(f"{name}_scales", scales, shape[:2])]

    def _vector(self, name: str, recipe: Recipe, size: int) -> str:
        return self._weight(name, self._draw(recipe, size), (size,))

    def _draw(self, recipe: Recipe, count: int) -> Data:
        return recipe.draw(self._rng, [min(count, _MOST_DRAWN)]).astype(self._floats)

    def _weight(self, name: str, values: Data, shape: Sequence[int]) -> str:
        """`values` are repeated until they fill the shape."""
        content = numpy_helper.tobytes_little_endian(values)
        whole, rest = divmod(math.prod(shape) * values.itemsize, len(content))
        data_type = helper.np_dtype_to_tensor_dtype(values.dtype)
        tensor = self._graph.initializer.add(name=name, dims=shape, data_type=data_type)
        tensor.raw_data = b"".join([content] * whole + [content[:rest]])
        return name

    def _integers(self, values: Any) -> str:
        return self._node("Constant", [], value=numpy_helper.from_array(np.array(values, np.int64)))

    def _node(self, op: str, inputs: Sequence[str], width: int | None = None, **attributes: Any) -> str:
        """An activation has a `width`, with which it is declared, since ONNX cannot infer onnxruntime's operators."""
        name = f"/model/{op}_{len(self._graph.node)}"
        self._graph.node.append(helper.make_node(op, inputs, [f"{name}/output_0"], name, **attributes))
        if width:
            self._declare(f"{name}/output_0", width)
        return f"{name}/output_0"

    def _declare(self, name: str, width: int) -> None:
        self._graph.value_info.append(helper.make_tensor_value_info(name, self._form.floats, [*_TOKENS, width]))
