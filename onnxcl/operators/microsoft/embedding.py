"""BERT's first layer: the normalized sum of a word's, a position's and a segment's embeddings."""

from onnxcl.errors import ModelError
from onnxcl.graph.dtypes import INT32
from onnxcl.graph.tensor import Tensor, full, iota, where
from onnxcl.operators.checks import shaped
from onnxcl.operators.microsoft.normalization import normalized_rows
from onnxcl.operators.microsoft.qlinear import real
from onnxcl.operators.microsoft.schema import Bytes, Floats, Indices, contrib, ranked


@contrib("EmbedLayerNormalization")
def embed_layer_normalization(
    word_ids: Indices,
    segment_ids: Indices | None,
    words: Floats,
    positions: Floats,
    segments: Floats | None,
    gamma: Floats,
    beta: Floats,
    mask: Indices | None = None,
    position_ids: Indices | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Tensor]:
    """`mask_index_type` only guides onnxruntime's shape inference."""
    rows = _looked_up(word_ids, position_ids, segment_ids, words, positions, segments)
    total = sum((row.widen() for row in rows[1:]), rows[0].widen())
    y = normalized_rows(total, gamma, beta, epsilon)[0]
    return [y.cast(words.dtype), _lengths(mask, word_ids), total.cast(words.dtype)]


@contrib("QEmbedLayerNormalization")
def quantized_embed_layer_normalization(
    word_ids: Indices,
    segment_ids: Indices | None,
    words: Bytes,
    positions: Bytes,
    segments: Bytes | None,
    gamma: Bytes,
    beta: Bytes,
    mask: Indices | None,
    word_scale: Floats,
    position_scale: Floats,
    segment_scale: Floats | None,
    gamma_scale: Floats,
    beta_scale: Floats,
    word_zero: Bytes,
    position_zero: Bytes,
    segment_zero: Bytes | None,
    gamma_zero: Bytes,
    beta_zero: Bytes,
    *,
    epsilon: float = 1e-12,
) -> list[Tensor]:
    rows = _looked_up(word_ids, None, segment_ids, words, positions, segments)
    total = real(rows[0], word_scale, word_zero) + real(rows[1], position_scale, position_zero)
    if segments and segment_scale and segment_zero:
        total = total + real(rows[2], segment_scale, segment_zero)
    elif segments or segment_scale or segment_zero:
        raise ModelError("the segments' embedding, scale and zero point go together")
    y = normalized_rows(total, real(gamma, gamma_scale, gamma_zero), real(beta, beta_scale, beta_zero), epsilon)[0]
    return [y, _lengths(mask, word_ids)]


def _looked_up(
    word_ids: Tensor,
    position_ids: Tensor | None,
    segment_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
) -> list[Tensor]:
    """Each token's row of the two or three tables."""
    tokens, width = ranked(word_ids, "input_ids", 2).shape[1], ranked(words, "word_embedding", 2).shape[1]

    def rows(table: Tensor, ids: Tensor, name: str) -> Tensor:
        count = ranked(table, name, 2).shape[0]
        return shaped(table, (count, width), name).gather(0, where(ids < 0, count, ids))  # a negative id must fail

    places = position_ids or iota(tokens).reshape((1, tokens))
    if places.shape not in ((1, tokens), word_ids.shape):
        raise ModelError(f"position_ids of shape {places.shape} do not fit input_ids of shape {word_ids.shape}")
    found = [rows(words, word_ids, "word_embedding"), rows(positions, places, "position_embedding")]
    if segments and segment_ids:
        found.append(rows(segments, shaped(segment_ids, word_ids.shape, "segment_ids"), "segment_embedding"))
    elif segments or segment_ids:
        raise ModelError("segment_ids and segment_embedding go together")
    return found


def _lengths(mask: Tensor | None, word_ids: Tensor) -> Tensor:
    if mask is None:
        return full(word_ids.shape[:1], 0, INT32)
    return shaped(mask, word_ids.shape, "the mask").equal(1).cast(INT32).sum(1)
