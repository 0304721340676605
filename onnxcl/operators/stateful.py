"""The layers of a decoder that hand a fixed-size state from one call to the next."""

from onnxcl.errors import ModelError
from onnxcl.graph.algorithms import scan
from onnxcl.graph.dtypes import FLOAT32
from onnxcl.graph.tensor import Tensor, concat, constant, full
from onnxcl.operators.activations import swish
from onnxcl.operators.axes import along, repeat
from onnxcl.operators.checks import shaped
from onnxcl.operators.registry import operator

# Whether a rule takes a decay, and whether it takes an update rate.
_RULES = {"linear": (False, False), "gated": (True, False), "delta": (False, True), "gated_delta": (True, True)}


@operator("CausalConvWithState", since=27)
def causal_convolution(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    past: Tensor | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> list[Tensor]:
    if activation not in ("none", "silu", "swish") or dilation < 1:
        raise ModelError(f"there is no activation {activation!r} with dilation {dilation}")
    if x.rank != 3 or w.rank != 3 or w.shape[:2] != (x.shape[1], 1) or w.shape[2] == 0:
        raise ModelError(f"weights of shape {w.shape} do not fit an input of shape {x.shape}")
    batch, channels, length = x.shape
    memory = (w.shape[2] - 1) * dilation
    joined = concat([shaped(past, (batch, channels, memory), "past_state"), x], 2) if past else x.pad(2, memory, 0)
    present = joined.slice(2, length, memory)
    if length == 0:
        return [x, present]
    y = (joined.widen().window(2, w.shape[2], 1, dilation) * w.widen()).sum(-1)
    if bias:
        y = y + along(shaped(bias, (channels,), "the bias").widen(), 1, 3)
    return [(y if activation == "none" else swish(y)).cast(x.dtype), present]


@operator("LinearAttention", since=27)
def linear_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    past: Tensor | None = None,
    decay: Tensor | None = None,
    beta: Tensor | None = None,
    *,
    chunk_size: int = 64,  # a hint that changes no result
    kv_num_heads: int,
    q_num_heads: int,
    scale: float = 0.0,
    update_rule: str = "gated_delta",
    v_num_heads: int = 0,
    outputs: int,
) -> list[Tensor]:
    if _RULES.get(update_rule) != (decay is not None, beta is not None):
        raise ModelError(f"there is no update_rule {update_rule!r} that takes these inputs")
    heads = v_num_heads or kv_num_heads
    if min(q_num_heads, kv_num_heads, heads) < 1 or q_num_heads % kv_num_heads or heads % kv_num_heads:
        raise ModelError(f"{q_num_heads} query and {heads} value heads cannot share {kv_num_heads} key heads")
    if v_num_heads and q_num_heads != kv_num_heads:
        raise ModelError("with v_num_heads, queries and keys must have as many heads")
    q, k, v = _split(query, query, q_num_heads), _split(key, query, kv_num_heads), _split(value, query, heads)
    batch, steps, _, depth = q.shape
    width, group = v.shape[3], q_num_heads // kv_num_heads
    k = shaped(k, (batch, steps, kv_num_heads, depth), "the split key")
    q, k = (repeat(x, 2, heads // kv_num_heads, each=True) for x in (q, k))
    q = q.reshape((batch, steps, heads, group, depth, 1))
    retained = _split(decay, query, heads).map("exp") if decay else None
    rates = _split(beta, query, 1) if beta else None
    if (retained and retained.shape[3] not in (1, depth)) or (rates and rates.shape[3] not in (1, heads)):
        raise ModelError(f"decay or beta does not fit {heads} heads with keys of size {depth}")

    def step(iteration: Tensor, values: list[Tensor]) -> list[Tensor]:
        state, written = values[0], v.gather(1, iteration).reshape((batch, heads, 1, width))
        address = k.gather(1, iteration).reshape((batch, heads, depth, 1))
        if retained:
            state = state * retained.gather(1, iteration).reshape((batch, heads, retained.shape[3], 1))
        if rates:
            rate = rates.gather(1, iteration).reshape((batch, rates.shape[3], 1, 1))
            written = rate * (written - (state * address).sum(2, keepdims=True))
        state = state + address * written
        return [state, (q.gather(1, iteration) * state.reshape((batch, heads, 1, depth, width))).sum(3)]

    shape, dtype = (batch, heads, depth, width), (past or query).dtype
    first = shaped(past, shape, "past_state").cast(FLOAT32) if past else full(shape, 0, FLOAT32)
    blank = full((batch, heads, group, width), 0, FLOAT32)
    states, read = scan(step, [first, blank], steps, keep=[0, 1] if outputs > 2 else [1])
    read = read * scale if scale else read / constant(depth, FLOAT32).map("sqrt")
    y = read.move_axis(0, 1).reshape((batch, steps, heads * group * width)).cast(query.dtype)
    if outputs <= 2:
        return [y, states.cast(dtype)]
    last = states.slice(0, steps - 1, 1).reshape(shape) if steps > 0 else first
    return [y, last.cast(dtype), states.move_axis(0, 1).cast(dtype)]


def _split(x: Tensor, query: Tensor, heads: int) -> Tensor:
    """[batch, time, heads * size] as float32 [batch, time, heads, size]."""
    if x.rank != 3 or x.shape[:2] != query.shape[:2] or x.shape[2] % heads:
        raise ModelError(f"shape {x.shape} is not {heads} head(s) for queries of shape {query.shape}")
    return x.cast(FLOAT32).reshape((*query.shape[:2], heads, x.shape[2] // heads))
