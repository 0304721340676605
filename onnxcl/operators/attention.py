"""Scaled dot-product attention and rotary position embeddings."""

import math

from onnxcl.errors import ModelError
from onnxcl.graph.dims import Dim
from onnxcl.graph.dtypes import BOOL, FLOAT64, INT64
from onnxcl.graph.tensor import Tensor, concat, constant, iota, where
from onnxcl.operators.checks import broadcastable, dtype_of
from onnxcl.operators.registry import operator


@operator("Attention")
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    lengths: Tensor | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 0,
) -> list[Tensor]:
    """`softmax_precision` counts as the least precision: the softmax never runs in 16 bits."""
    if (past_key is None) != (past_value is None) or (past_key is not None and lengths is not None):
        raise ModelError("past_key and past_value go together, and exclude nonpad_kv_seqlen")
    if qk_matmul_output_mode not in range(4) or min(left_window_size, right_window_size) < -1:
        raise ModelError("qk_matmul_output_mode must be 0 to 3, and a window size at least -1")
    queries, keys, values = split_heads(q, q_num_heads), split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
    past: Dim = 0
    if past_key is not None and past_value is not None:
        keys, values = concat([past_key, keys], 2), concat([past_value, values], 2)
        past = past_key.shape[2]
    if keys.shape[:3] != values.shape[:3] or keys.shape[1] == 0 or queries.shape[1] % keys.shape[1]:
        raise ModelError(f"queries {queries.shape}, keys {keys.shape} and values {values.shape} do not fit together")

    wide = queries.widen()
    factor = 1 / constant(queries.shape[3], wide.dtype).map("sqrt") if scale is None else scale
    products = grouped_query_product(wide * factor, keys.widen().permute((0, 1, 3, 2)))
    capped = softcap * (products / softcap).map("tanh") if softcap > 0 else products
    scores = capped if mask is None else _masked(capped, mask)
    scores = _windowed(scores, past, lengths, left_window_size, 0 if is_causal else right_window_size)
    in_doubles = softmax_precision != 0 and dtype_of(softmax_precision) == FLOAT64
    weights = softmax_or_zeros(scores.cast(FLOAT64) if in_doubles else scores)
    y = grouped_query_product(weights.cast(values.widen().dtype), values.widen()).cast(q.dtype)
    shown = (products, capped, scores, weights)[qk_matmul_output_mode]
    return [join_heads(y) if q.rank == 3 else y, keys, values, shown.cast(q.dtype)]


@operator("RotaryEmbedding")
def rotary_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = split_heads(x, num_heads).widen()
    *leading, size = heads.shape
    rotated = rotary_embedding_dim or size
    if rotated % 2:
        raise ModelError(f"the {rotated} rotated elements of a head do not form pairs")
    half = rotated // 2

    def per_token(cache: Tensor) -> Tensor:
        table = cache if positions is None else cache.gather(0, positions)
        if table.rank != 3 or table.shape[2] != half:
            raise ModelError(f"a cache of shape {cache.shape} does not give {half} angles for each token")
        return broadcastable(table.reshape((table.shape[0], 1, *table.shape[1:])), (*leading, half), "a cache").widen()

    step, second = (2, 1) if interleaved else (1, half)
    a, b = heads.slice(3, 0, half, step), heads.slice(3, second, half, step)
    cos, sin = per_token(cos), per_token(sin)
    parts = [a * cos - b * sin, a * sin + b * cos]
    if interleaved:
        parts = [concat([part.reshape((*part.shape, 1)) for part in parts], 4).reshape((*leading, rotated))]
    y = concat([*parts, heads.slice(3, rotated, size - rotated)], 3).cast(x.dtype)
    return join_heads(y) if x.rank == 3 else y


def split_heads(x: Tensor, count: int) -> Tensor:
    """`x` as [batch, heads, tokens, size], which it either is already or holds as [batch, tokens, heads * size]."""
    if x.rank == 4 and count in (0, x.shape[1]):
        return x
    if x.rank != 3 or count < 1 or x.shape[2] % count:
        raise ModelError(f"shape {x.shape} does not split into {count} heads")
    return x.reshape((*x.shape[:2], count, x.shape[2] // count)).permute((0, 2, 1, 3))


def join_heads(x: Tensor) -> Tensor:
    batch, heads, tokens, size = x.shape
    return x.permute((0, 2, 1, 3)).reshape((batch, tokens, heads * size))


def grouped_query_product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`, where each head of `b` serves a group of `a`'s. Stacking a group's rows saves repeating `b`."""
    batch, heads, rows, size = a.shape
    stacked = a.reshape((batch, b.shape[1], heads // b.shape[1] * rows, size))
    return (stacked @ b).reshape((batch, heads, rows, b.shape[3]))


def _masked(scores: Tensor, mask: Tensor) -> Tensor:
    """A mask's last axis does not broadcast: the keys beyond its end are hidden."""
    mask = mask if mask.dtype == BOOL else mask.cast(scores.dtype)
    if mask.rank and mask.shape[-1] < scores.shape[-1]:
        mask = mask.pad(-1, 0, scores.shape[-1] - mask.shape[-1], False if mask.dtype == BOOL else -math.inf)
    mask = broadcastable(mask, scores.shape, "attn_mask")
    return where(mask, scores, -math.inf) if mask.dtype == BOOL else scores + mask


def _windowed(scores: Tensor, past: Dim, lengths: Tensor | None, left: int, right: int) -> Tensor:
    """Hide the padding, and the keys more than `left` before or `right` after a query. A bound of -1 is none."""
    batch, _, queries, keys = scores.shape
    offset = constant(past, INT64)
    if lengths is not None:
        lengths = lengths.reshape((batch, 1, 1, 1))
        scores, offset = where(iota(keys) < lengths, scores, -math.inf), lengths - queries
    ahead = iota(keys) - (iota(queries).reshape((queries, 1)) + offset)
    if left >= 0:
        scores = where(ahead >= -left, scores, -math.inf)
    return where(ahead <= right, scores, -math.inf) if right >= 0 else scores


def softmax_or_zeros(scores: Tensor) -> Tensor:
    """A query that sees no key gets no weights, where a plain softmax would give NaN."""
    peak = scores.max(-1, keepdims=True)
    blind = peak.equal(-math.inf)
    powers = (scores - where(blind, 0, peak)).map("exp")
    return powers / where(blind, 1, powers.sum(-1, keepdims=True))
