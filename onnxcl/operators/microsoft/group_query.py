"""Attention with a KV cache, as onnxruntime's builder of language models writes it."""

import math

from onnxcl.errors import ModelError, UnsupportedError
from onnxcl.graph.dims import Dim
from onnxcl.graph.dtypes import INT32, INT64, is_float, is_integer
from onnxcl.graph.tensor import Tensor, iota, where
from onnxcl.operators.attention import (
    grouped_query_product,
    join_heads,
    rotary_embedding,
    softmax_or_zeros,
    split_heads,
)
from onnxcl.operators.checks import broadcastable, in_range, shaped, size_in, unless_empty
from onnxcl.operators.normalization import rms_normalization
from onnxcl.operators.registry import operator
from onnxcl.operators.scatters import write_runs


@operator("com.microsoft.GroupQueryAttention")
def group_query_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    last_positions: Tensor,
    total_length: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    position_ids: Tensor | None = None,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    key_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
    query_gain: Tensor | None = None,
    key_gain: Tensor | None = None,
    query_lengths: Tensor | None = None,
    *,
    causal: int = 1,
    do_rotary: int = 0,
    k_norm_epsilon: float | None = None,
    k_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    kv_num_heads: int,
    local_window_size: int = -1,
    num_heads: int,
    q_norm_epsilon: float | None = None,
    qk_norm_epsilon: float = 1e-6,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    sliding_window_cache: int = 0,
    smooth_softmax: int = 0,
    softcap: float = 0.0,
    v_quant_type: str = "NONE",
) -> list[Tensor]:
    """Each sample has its own length, and any padding on the right. The cache grows only if it must."""
    is_quantised = key_scale or value_scale or kv_cache_bit_width or {k_quant_type, v_quant_type} != {"NONE"}
    if is_quantised or sliding_window_cache:
        raise UnsupportedError("its cache is quantised, or holds only a window")
    if not causal and local_window_size >= 0:
        raise ModelError("with causal=0, local_window_size must be -1")
    q, k, v = _heads(query, key, value, num_heads, kv_num_heads)
    batch, _, tokens, size = q.shape
    total = size_in(total_length, "total_sequence_length")
    if not all(is_integer(x.dtype) for x in (last_positions, total_length, query_lengths) if x) or total < tokens:
        raise ModelError(f"its lengths must be integers, with a total of at least the {tokens} new token(s)")
    # For each sample: its length with the new tokens, and the position of the first of those.
    lengths = in_range(_per_sample(last_positions, batch, "seqlens_k"), total).cast(INT32) + 1
    counts = (
        _per_sample(query_lengths, batch, "query_seqlens").cast(INT32) if query_lengths else lengths.minimum(tokens)
    )
    starts = lengths - counts
    positions = starts.reshape((batch, 1)) + iota(tokens, INT32)

    if query_gain and key_gain:
        q = rms_normalization(q, query_gain, epsilon=q_norm_epsilon or qk_norm_epsilon)
        k = rms_normalization(k, key_gain, epsilon=k_norm_epsilon or qk_norm_epsilon)
    if do_rotary:
        if not (cos and sin) or cos.rank != 2 or 2 * cos.shape[1] > size:
            raise ModelError(f"do_rotary needs cos_cache and sin_cache, with at most {size} / 2 angles a position")
        given = _rotary_positions(position_ids, batch, tokens, total) if position_ids else positions
        rotated = 2 * int(cos.shape[1])
        q, k = (
            rotary_embedding(x, cos, sin, given, interleaved=rotary_interleaved, rotary_embedding_dim=rotated)
            for x in (q, k)
        )
    if (past_key is None) != (past_value is None) or (query_gain is None) != (key_gain is None):
        raise ModelError("past_key and past_value go together, and so do q_norm_weight and k_norm_weight")
    if past_key and past_value and past_key.shape[2:3] != past_value.shape[2:3]:
        raise ModelError(f"past_key has shape {past_key.shape}, but past_value {past_value.shape}")
    keys, values = (
        _present(past, new, starts, total, query_lengths is None) for past, new in ((past_key, k), (past_value, v))
    )

    wide = q.widen() * (scale or 1 / math.sqrt(int(size)))
    scores = grouped_query_product(wide, keys.slice(2, 0, total).widen().permute((0, 1, 3, 2)))
    if softcap > 0:
        scores = softcap * (scores / softcap).map("tanh")
    if bias := unless_empty(bias):
        if bias.rank != 4 or bias.shape[3] < total:
            raise ModelError(f"attention_bias has shape {bias.shape}, but needs four axes and {total} keys")
        scores = scores + broadcastable(bias.slice(3, 0, total), scores.shape, "attention_bias").cast(scores.dtype)
    places, lengths = iota(total, INT32), lengths.reshape((batch, 1, 1, 1))
    ends = (positions.reshape((batch, 1, tokens, 1)) + 1).minimum(lengths) if causal else lengths
    scores = where(places < ends, scores, -math.inf)
    if local_window_size >= 0:
        scores = where(places >= ends - local_window_size, scores, -math.inf)
    weights = _with_sinks(scores, sinks) if sinks or smooth_softmax == 1 else softmax_or_zeros(scores)
    # What a cache holds beyond a sample's length may be anything, NaN too.
    known = where(places.reshape((total, 1)) < lengths, values.slice(2, 0, total).widen(), 0)
    results = [join_heads(grouped_query_product(weights, known)).cast(query.dtype), keys, values]
    return [*results, weights.cast(query.dtype)] if qk_output == 2 else results


def _heads(query: Tensor, key: Tensor | None, value: Tensor | None, heads: int, kv_heads: int) -> list[Tensor]:
    """Without a key and a value, the query holds all three."""
    if query.rank != 3 or not is_float(query.dtype) or min(heads, kv_heads) < 1 or heads % kv_heads:
        raise ModelError(
            f"a {query.dtype} query of shape {query.shape} cannot have {heads} heads on {kv_heads} of keys"
        )
    query = query.reshape((*query.shape[:2], int(query.shape[2])))  # a fused kernel is for one size of head
    if key is None and value is None:
        whole = split_heads(query, heads + 2 * kv_heads)
        return [whole.slice(1, 0, heads), whole.slice(1, heads, kv_heads), whole.slice(1, heads + kv_heads, kv_heads)]
    if key is None or value is None or {key.dtype, value.dtype} != {query.dtype}:
        raise ModelError("key and value go together, and have the query's type")
    q, k, v = split_heads(query, heads), split_heads(key, kv_heads), split_heads(value, kv_heads)
    if k.shape[2] != q.shape[2]:
        raise UnsupportedError("it has more or fewer new keys than queries")
    shape = (q.shape[0], kv_heads, *q.shape[2:])
    return [q, shaped(k, shape, "the split key"), shaped(v, shape, "the split value")]


def _per_sample(x: Tensor, batch: Dim, name: str) -> Tensor:
    if x.size != batch:
        raise ModelError(f"{name} has shape {x.shape}, but there are {batch} sample(s)")
    return x.reshape((batch,))


def _rotary_positions(given: Tensor, batch: Dim, tokens: Dim, total: Dim) -> Tensor:
    """Of a first prompt's, only the first counts."""
    if tokens == total:
        return given.reshape((given.size,)).slice(0, 0, 1).cast(INT64) + iota(tokens).reshape((1, tokens))
    return shaped(given, (batch, tokens), "position_ids")


def _present(past: Tensor | None, new: Tensor, starts: Tensor, total: Dim, is_sure_to_fit: bool) -> Tensor:
    past = past or new.slice(2, 0, 0)
    if past.rank != 4 or past.dtype != new.dtype or (*past.shape[:2], past.shape[3]) != (*new.shape[:2], new.shape[3]):
        raise ModelError(
            f"a {past.dtype} cache of shape {past.shape} does not fit {new.dtype} heads of shape {new.shape}"
        )
    length = max(past.shape[2], total)
    return write_runs(past, new, starts if is_sure_to_fit else in_range(starts, length - new.shape[2] + 1), 2, length)


def _with_sinks(scores: Tensor, sinks: Tensor | None) -> Tensor:
    """A softmax with one more logit for each head, whose weight goes nowhere. It is 0 unless it is given."""
    heads = scores.shape[1]
    sink = shaped(sinks, (heads,), "head_sink").reshape((heads, 1, 1)).cast(scores.dtype) if sinks else 0
    peak = scores.max(-1, keepdims=True).maximum(sink)
    powers = (scores - peak).map("exp")
    return powers / (powers.sum(-1, keepdims=True) + (sink - peak).map("exp"))
