"""Attention whose scores and probabilities pass through subgraphs."""

from onnxcl.errors import ModelError
from onnxcl.graph.dtypes import widened
from onnxcl.graph.tensor import Tensor, constant
from onnxcl.operators.activations import softmax_over
from onnxcl.operators.axes import repeat
from onnxcl.operators.checks import dtype_of, shaped
from onnxcl.operators.registry import Subgraph, operator


@operator("ai.onnx.preview.FlexAttention")
def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    prob_mod: Subgraph | None = None,
    scale: float | None = None,
    score_mod: Subgraph | None = None,
    softmax_precision: int | None = None,
) -> Tensor:
    if not query.rank == key.rank == value.rank == 4 or key.shape[1] == 0 or query.shape[1] % key.shape[1]:
        raise ModelError(f"queries of shape {query.shape} do not fit keys of shape {key.shape}")
    batch, heads, _, depth = query.shape
    shaped(key, (batch, *value.shape[1:3], depth), "K")
    shaped(value, (*key.shape[:3], value.shape[3]), "V")
    precision = widened(query.dtype) if softmax_precision is None else dtype_of(softmax_precision)
    key, value = (repeat(x.widen(), 1, heads // key.shape[1], each=True) for x in (key, value))
    scores = query.widen() @ key.move_axis(2, 3)
    scores = scores / constant(depth, scores.dtype).map("sqrt") if scale is None else scores * scale
    weights = _modified(softmax_over(_modified(scores.cast(precision), score_mod), [3]), prob_mod)
    return (weights.cast(value.dtype) @ value).cast(query.dtype)


def _modified(x: Tensor, modifier: Subgraph | None) -> Tensor:
    results = modifier(x) if modifier else [x]
    if [y.spec for y in results] != [x.spec]:
        raise ModelError(f"a modifier must keep {x.dtype} values of shape {x.shape}")
    return results[0]
