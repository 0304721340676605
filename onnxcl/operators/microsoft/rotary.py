"""Rotary position embeddings, with the inputs in onnxruntime's order."""

from onnxcl.errors import ModelError, UnsupportedError
from onnxcl.graph.tensor import Tensor, iota, where
from onnxcl.operators.attention import rotary_embedding, split_heads
from onnxcl.operators.checks import scalar, shaped
from onnxcl.operators.microsoft.schema import Flag, Floats, Indices, contrib, ranked


@contrib("RotaryEmbedding")
def rotary(
    x: Floats,
    positions: Indices,
    cos: Floats,
    sin: Floats,
    *,
    interleaved: Flag = 0,
    is_packed_batching: Flag = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Tensor:
    """A single position is that of the first token. As in onnxruntime, `scale` has no effect."""
    if is_packed_batching:
        raise UnsupportedError("packed batches have no lowering")
    limit, angles = ranked(cos, "cos_cache", 2).shape
    if angles == 0 or not x.dtype == cos.dtype == shaped(sin, cos.shape, "sin_cache").dtype:
        raise ModelError(f"the caches must hold at least one angle for each position, as {x.dtype}")
    if ranked(x, "the input", 3, 4).rank == 3 and not (num_heads or rotary_embedding_dim):
        num_heads = int(x.shape[2] // (2 * angles))
    batch, _, tokens, size = split_heads(x, num_heads).shape
    if not 0 <= rotary_embedding_dim <= size:
        raise ModelError(f"rotary_embedding_dim is {rotary_embedding_dim}, but a head has {size} elements")
    if 0 < rotary_embedding_dim < size and 2 * angles == size:
        raise UnsupportedError("its caches hold more angles than it uses")
    if positions.rank < 2:
        positions = scalar(positions, "position_ids") + iota(tokens, positions.dtype).reshape((1, tokens))
    else:
        positions = shaped(positions, (batch, tokens), "position_ids")
    positions = where(positions < 0, limit, positions)  # to fail, where a gather would count from the end
    return rotary_embedding(
        x, cos, sin, positions, interleaved=interleaved, num_heads=num_heads, rotary_embedding_dim=rotary_embedding_dim
    )
