"""Multi-head attention, with or without its input projection. Padding lowers a score, and does not hide it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxcl.errors import ModelError, UnsupportedError
from onnxcl.graph.dims import Dim, Shape
from onnxcl.graph.dtypes import FLOAT32, INT64
from onnxcl.graph.tensor import Tensor, concat, constant, iota, where
from onnxcl.operators.activations import softmax_over
from onnxcl.operators.attention import join_heads, rotary_embedding, split_heads
from onnxcl.operators.checks import broadcastable, scalar, shaped
from onnxcl.operators.microsoft.quantized_products import scaled_product
from onnxcl.operators.microsoft.schema import Bytes, Flag, Floats, Indices, biased, contrib, ranked

_LOWEST = float(np.finfo(FLOAT32).min)
_ROTARY_BASE = 10000.0
_SHARED_BUFFER = "a past that shares its buffer with the present has no lowering"


@dataclass(frozen=True)
class _Attributes:
    """Those that all three operators have."""

    num_heads: int
    mask_filter_value: float = -10000.0
    scale: float = 0.0  # stands for the usual one
    unidirectional: Flag = 0


@contrib("MultiHeadAttention")
def multi_head_attention(
    query: Floats,
    key: Floats | None = None,
    value: Floats | None = None,
    bias: Floats | None = None,
    mask: Indices | None = None,
    attention_bias: Floats | None = None,
    past_key: Floats | None = None,
    past_value: Floats | None = None,
    past_length: Indices | None = None,
    cache_indirection: Indices | None = None,
    *,
    attributes: _Attributes,
) -> list[Tensor]:
    if past_length or cache_indirection:
        raise UnsupportedError(_SHARED_BUFFER)
    q, k, v = _unpacked(query, key, value, attributes.num_heads)
    is_cached = key is not None and key.rank == 4  # such keys and values have had their bias
    if bias:
        widths = [x.shape[1] * x.shape[3] for x in (q, k, v)]
        q_bias, k_bias, v_bias = _split(shaped(bias, (sum(widths),), "the bias"), widths)
        q = _with_bias(q, q_bias)
        if not is_cached:
            k, v = _with_bias(k, k_bias), _with_bias(v, v_bias)
    past: Dim = 0
    if past_key and past_value and not is_cached:
        past, k, v = ranked(past_key, "past_key", 4).shape[2], _grown(past_key, k), _grown(past_value, v)
    elif past_key or past_value:
        raise ModelError("past_key and past_value go together, and exclude a key with 4 axes")
    y, scores = _attend(q, k, v, past, mask, attention_bias, attributes)
    return [y, k, v, scores]


@contrib("Attention")
def attention(
    x: Floats,
    weights: Floats,
    bias: Floats | None = None,
    mask: Indices | None = None,
    past: Floats | None = None,
    attention_bias: Floats | None = None,
    past_length: Indices | None = None,
    *,
    attributes: _Attributes,
    do_rotary: Flag = 0,
    past_present_share_buffer: Flag = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    rotary_embedding_dim: int = 0,
) -> list[Tensor]:
    if past and past_present_share_buffer:
        raise UnsupportedError(_SHARED_BUFFER)
    projected = biased(ranked(x, "the input", 3) @ ranked(weights, "the weights", 2), bias).cast(x.dtype)
    rotated = rotary_embedding_dim if do_rotary else None
    return _self_attention(projected, qkv_hidden_sizes, rotated, mask, past, attention_bias, attributes)


@contrib("QAttention")
def quantized_attention(
    x: Bytes,
    weights: Bytes,
    bias: Floats,
    x_scale: Floats,
    weight_scale: Floats,
    mask: Indices | None = None,
    x_zero: Bytes | None = None,
    weight_zero: Bytes | None = None,
    past: Floats | None = None,
    *,
    attributes: _Attributes,
    do_rotary: Flag = 0,
    past_present_share_buffer: Flag = 0,
) -> list[Tensor]:
    if past and past_present_share_buffer:
        raise UnsupportedError(_SHARED_BUFFER)
    x, weights = ranked(x, "the input", 3), ranked(weights, "the weights", 2)
    projected = scaled_product(x, weights, scalar(x_scale, "input_scale"), weight_scale, x_zero, weight_zero, bias)
    return _self_attention(projected, (), 0 if do_rotary else None, mask, past, None, attributes)


def _self_attention(
    projected: Tensor,
    widths: Sequence[Dim],
    rotated: int | None,
    mask: Tensor | None,
    past: Tensor | None,
    attention_bias: Tensor | None,
    attributes: _Attributes,
) -> list[Tensor]:
    """The result and the present. `projected` holds each token's query, key and value side by side."""
    width = projected.shape[2]
    widths = widths or [width // 3] * 3
    if len(widths) != 3 or min(widths) < 1 or sum(widths) != width:
        raise ModelError(f"the weights' {width} columns do not split into queries, keys and values of {list(widths)}")
    q, k, v = (split_heads(part, attributes.num_heads) for part in _split(projected, widths))
    start = ranked(past, "past", 5).shape[3] if past else 0
    if rotated is not None:
        q, k = _rotated(q, start, rotated), _rotated(k, start, rotated)
    if past is None and k.shape != v.shape:  # they cannot be stacked, so there is no present
        return [_attend(q, k, v, 0, mask, attention_bias, attributes)[0]]
    present = concat([x.reshape((1, *x.shape)) for x in (k, v)], 0)
    if past:
        present = _grown(past, present)
        k, v = (present.slice(0, place, 1).reshape(present.shape[1:]) for place in range(2))
    return [_attend(q, k, v, start, mask, attention_bias, attributes)[0], present]


def _attend(
    q: Tensor, k: Tensor, v: Tensor, past: Dim, mask: Tensor | None, bias: Tensor | None, attributes: _Attributes
) -> tuple[Tensor, Tensor]:
    """The result with its heads joined, and the scores before the softmax."""
    if q.shape[:2] != k.shape[:2] or q.shape[3] != k.shape[3] or k.shape[:3] != v.shape[:3]:
        raise ModelError(f"queries {q.shape}, keys {k.shape} and values {v.shape} do not fit together")
    if not q.dtype == k.dtype == v.dtype:
        raise ModelError(f"queries, keys and values must have one type, not {q.dtype}, {k.dtype} and {v.dtype}")
    wide = q.widen()
    factor = attributes.scale or 1 / constant(q.shape[3], wide.dtype).map("sqrt")
    scores = (wide * factor) @ k.widen().permute((0, 1, 3, 2))
    _, _, queries, keys = scores.shape
    if bias:
        scores = scores + broadcastable(ranked(bias, "attention_bias", 4), scores.shape, "attention_bias").widen()
    if mask and (visible := _visible(mask, scores.shape)):
        scores = scores + where(visible, 0, constant(attributes.mask_filter_value, scores.dtype))
    if attributes.unidirectional and past + queries == keys:
        scores = where(iota(keys) <= iota(queries).reshape((queries, 1)) + past, scores, _LOWEST)
    elif attributes.unidirectional and queries != 1:  # a lone query sees every key
        raise UnsupportedError("it is unidirectional, but its queries and its new keys differ in number")
    return join_heads(softmax_over(scores, [3]) @ v.widen()).cast(q.dtype), scores.cast(q.dtype)


def _visible(mask: Tensor, scores: Shape) -> Tensor | None:
    """Where a key is no padding, shaped to broadcast against the scores. None if the mask treats all keys alike."""
    batch, _, queries, keys = scores
    if ranked(mask, "the mask", 1, 2, 3, 4).rank == 1:
        return _within_bounds(mask.cast(INT64), batch, keys)
    if mask.rank == 2:
        if mask.shape != (batch, keys) and mask.shape in ((batch, 1), (1, 1)):
            return None
        return shaped(mask, (batch, keys), "the mask").reshape((batch, 1, 1, keys)) > 0
    if mask.rank == 3:
        return shaped(mask, (batch, queries, keys), "the mask").reshape((batch, 1, queries, keys)) > 0
    longest = mask.shape[3]
    if mask.shape[:3] != (batch, 1, longest) or not queries <= keys <= longest:
        raise ModelError(f"a mask of shape {mask.shape} is not a square of at least {keys} for each of {batch} texts")
    return mask.slice(2, keys - queries, queries).slice(3, 0, keys) > 0


def _within_bounds(bounds: Tensor, batch: Dim, keys: Dim) -> Tensor:
    """Each text's end comes first. Its start may follow, or offsets that only kernels for packed batches read."""
    if bounds.size not in (batch, 2 * batch, 3 * batch + 2):
        raise ModelError(f"a mask with one axis has {batch}, {2 * batch} or {3 * batch + 2} entries, not {bounds.size}")
    visible = iota(keys) < bounds.slice(0, 0, batch).reshape((batch, 1, 1, 1))
    if bounds.size == 2 * batch:
        return visible & (iota(keys) >= bounds.slice(0, batch, batch).reshape((batch, 1, 1, 1)))
    return visible


def _unpacked(query: Tensor, key: Tensor | None, value: Tensor | None, heads: int) -> list[Tensor]:
    """Queries, keys and values as [batch, heads, tokens, size]."""
    if heads < 1:
        raise ModelError(f"num_heads must be positive, not {heads}")
    if key is None and value is None:
        return _unstacked(query, heads, 3, "a query without a key")
    if key is None:
        raise ModelError("it has a value, but no key")
    q = split_heads(ranked(query, "the query", 3), heads)
    if value is None:
        return [q, *_unstacked(key, heads, 2, "a key without a value")]
    return [q, split_heads(key, heads), split_heads(ranked(value, "the value", key.rank), heads)]


def _unstacked(x: Tensor, heads: int, count: int, name: str) -> list[Tensor]:
    batch, tokens, _, _, size = ranked(x, name, 5).shape
    parts = shaped(x, (batch, tokens, heads, count, size), name)
    return [parts.slice(3, n, 1).reshape((batch, tokens, heads, size)).permute((0, 2, 1, 3)) for n in range(count)]


def _split(x: Tensor, widths: Sequence[Dim]) -> list[Tensor]:
    return [x.slice(-1, sum(widths[:place]), width) for place, width in enumerate(widths)]


def _with_bias(x: Tensor, bias: Tensor) -> Tensor:
    return x + bias.reshape((x.shape[1], 1, x.shape[3]))


def _grown(past: Tensor, new: Tensor) -> Tensor:
    """`concat` would pass over an empty past, whatever its shape."""
    if past.rank != new.rank or past.shape[:-2] != new.shape[:-2] or past.shape[-1] != new.shape[-1]:
        raise ModelError(f"a past of shape {past.shape} does not fit new tokens of shape {new.shape}")
    return concat([past, new], -2)


def _rotated(x: Tensor, start: Dim, count: int) -> Tensor:
    """GPT-NeoX's rotation of the first `count` elements of each head, or of all."""
    _, _, tokens, size = x.shape
    count = count or int(size)
    if not 0 < count <= size:
        raise ModelError(f"rotary_embedding_dim is {count}, but a head has {size} elements")
    frequencies = constant(_ROTARY_BASE ** (-np.arange(0, count, 2) / count), FLOAT32)
    angles = ((iota(tokens) + start).cast(FLOAT32).reshape((1, tokens, 1)) * frequencies).cast(x.widen().dtype)
    return rotary_embedding(x, angles.map("cos"), angles.map("sin"), rotary_embedding_dim=count)
