"""Fused attention: the portable kernels, the twin of the one on tensor cores, and that itself where there are some."""

import numpy as np
import onnx.parser
import pytest
from onnx.helper import make_node

from onnxcl.compiler import compile_graph, find_attention
from onnxcl.graph.dims import recording
from onnxcl.models.bert import Sizes, bert, bert_feed
from tests.support import assert_close, lower_whole, make_model, open_session, run_onnxruntime
from tests.targets.devices import described_target

EMULATED = {"device": "pocl", "backend": "gpu", "units": frozenset({"emulated"})}
ON_EACH = pytest.mark.parametrize(
    "options", [EMULATED, pytest.param({}, marks=pytest.mark.slow)], ids=["emulated", "best"]
)


def attention(queries, keys, depth=16, width=32):
    """The keys of the first block are all masked out, so the softmax starts without a peak."""
    random = np.random.default_rng(0)
    shapes = {"q": (2, queries, depth), "k": (1, depth, keys), "v": (2, keys, width), "mask": (queries, keys)}
    feed = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    feed["mask"][:, : keys - 5] = -np.inf
    feed["mask"][1:, ::2] = 0
    nodes = [
        make_node("MatMul", ["q", "k"], ["scores"]),
        make_node("Mul", ["scores", "scale"], ["scaled"]),
        make_node("Add", ["mask", "scaled"], ["logits"]),
        make_node("Softmax", ["logits"], ["weights"]),
        make_node("MatMul", ["weights", "v"], ["y"]),
    ]
    return make_model(nodes, feed, constants={"scale": np.float32(depth**-0.5)}), feed


@ON_EACH
@pytest.mark.parametrize("precision", ["tf32", "fp16"])
def test_attention_agrees_over_blocks_that_its_sizes_do_not_fill(precision, options):
    model, feed = attention(67, 70)
    session = open_session(model, precision=precision, **options)
    assert_close(session.run(None, feed), run_onnxruntime(model, feed), 2e-3)
    assert options is not EMULATED or session.stats().launches == 1


@pytest.mark.slow
@ON_EACH
@pytest.mark.parametrize("precision", ["tf32", "fp16"])
def test_a_transformer_layer_agrees_as_its_sizes_change(precision, options):
    sizes = Sizes(layers=1, width=128, heads=2, vocabulary=100)
    model = bert(sizes=sizes)
    session = open_session(model, precision=precision, **options)
    for batch, tokens in ((2, 7), (3, 20), (2, 131)):
        feed = bert_feed(batch, tokens, sizes)
        assert_close(session.run(None, feed), run_onnxruntime(model, feed), 3e-3)


def projected(queries, constants, source="x", dtype=np.float32):
    """Attention on three projections. The nodes `queries` lead from "q" to "queries"."""
    random = np.random.default_rng(0)
    feed = {name: random.standard_normal((2, 70, 32)).astype(dtype) for name in dict.fromkeys(("x", source))}
    weights = {f"w{name}": (random.standard_normal((32, 32)) / 6).astype(dtype) for name in "qkv"}
    weights["wq"] *= constants.get("gain", 1)
    nodes = [make_node("MatMul", [source if name == "q" else "x", f"w{name}"], [name]) for name in "qkv"]
    nodes += [
        *queries,
        make_node("Mul", ["k", "c"], ["kc"]),
        make_node("Transpose", ["kc"], ["turned"], perm=[0, 2, 1]),
        make_node("Mul", ["turned", "b"], ["keys"]),
        make_node("MatMul", ["queries", "keys"], ["scores"]),
        make_node("Softmax", ["scores"], ["weights"]),
        make_node("MatMul", ["weights", "v"], ["y"]),
    ]
    return make_model(nodes, feed, constants=weights | constants | {"b": dtype(1.7), "c": dtype(-0.5)}), feed


SCALED = [make_node("Mul", ["q", "a"], ["queries"])]
PADDED = [make_node("Mul", ["q", "a"], ["qa"]), make_node("Pad", ["qa", "pads", "fill"], ["queries"])]
FACTORS = {
    "merged": (SCALED, {"a": np.float32(0.3)}),
    "halves": (SCALED, {"a": np.float16(0.3)}, "x", np.float16),
    "padded": (PADDED, {"a": np.float32(0.3), "pads": np.array([0, 1, 0, 0, 2, 0]), "fill": np.float32(0.5)}),
    "too large until scaled": (SCALED, {"a": np.float32(1e-5), "gain": np.float32(3e4)}, "other"),
}


@ON_EACH
@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("case", FACTORS)
def test_the_factors_of_projected_queries_and_keys_reach_the_scores(case, options):
    model, feed = projected(*FACTORS[case])
    session = open_session(model, precision="fp16", **options)
    assert_close(session.run(None, feed), run_onnxruntime(model, feed), 3e-3)
    assert options is not EMULATED or "attention" in session.explain(feed).launches[-1].kernel


BACKENDS = {"cpu": {"backend": "cpu"}, "gpu": {"backend": "gpu"}, "unit": {"precision": "tf32", **EMULATED}}


def check_fused(model, feed, backend, expected=None):
    session = open_session(model, **BACKENDS[backend])
    assert_close(session.run(None, feed), expected or run_onnxruntime(model, feed), 3e-3 if backend == "unit" else 1e-5)
    assert any(launch.kernel.startswith("attention") for launch in session.explain(feed).launches)


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
@pytest.mark.parametrize(("queries", "keys", "depth", "width"), [(67, 70, 5, 3), (9, 7, 160, 80), (100, 131, 40, 128)])
def test_heads_of_any_size_are_fused(backend, queries, keys, depth, width):
    check_fused(*attention(queries, keys, depth, width), backend)


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
def test_a_head_wider_than_a_panel_is_fused_where_its_scores_are_many(backend, monkeypatch):
    monkeypatch.setitem(find_attention.__globals__, "_MANY_SCORES", 100)
    check_fused(*attention(20, 70, 16, 300), backend)


def test_a_matrix_unit_takes_heads_that_fill_no_block():
    check_fused(*attention(19, 21, 20, 12), "unit")


def drawn(**shapes):
    random = np.random.default_rng(0)
    return {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_operator_is_fused_with_groups_a_past_and_a_query_that_sees_nothing(backend):
    feed = drawn(q=(2, 4, 9, 16), k=(2, 2, 9, 16), v=(2, 2, 9, 32), old_k=(2, 2, 70, 16), old_v=(2, 2, 70, 32))
    feed["mask"] = np.random.default_rng(0).random((9, 79)) < 0.8
    feed["mask"][4] = False
    inputs, outputs = ["q", "k", "v", "mask", "old_k", "old_v"], ["y", "new_k", "new_v"]
    model = make_model([make_node("Attention", inputs, outputs, is_causal=1, softcap=5.0)], feed, outputs, opset=23)
    keys, values = (np.concatenate([feed[f"old_{name}"], feed[name]], 2) for name in "kv")
    logits = 5 * np.tanh(feed["q"] @ keys.repeat(2, 1).swapaxes(2, 3) / 4 / 5)
    powers = np.exp(logits) * (feed["mask"] & np.tri(9, 79, 70, bool))
    y = powers / np.maximum(powers.sum(-1, keepdims=True), 1e-30) @ values.repeat(2, 1)
    check_fused(model, feed, backend, [y.astype(np.float32), keys, values])


SPELLINGS = {
    "without NaN, as PyTorch has it": """
        t = Transpose<perm=[0, 1, 3, 2]>(k)  s = MatMul(q, t)  l = Add(s, hidden)  p = Softmax(l)
        bad = IsNaN(p)  zero = Constant<value_float=0.0>()  w = Where(bad, zero, p)  y = MatMul(w, v)""",
    "by Einsum, and masked again, as Keras has it": """
        s = Einsum<equation="abed,abcd->abce">(k, q)  p = Softmax(s)  w = Mul(p, mask)
        y = Einsum<equation="abce,abed->acbd">(w, v)""",
    "masked before and after, with a query that sees nothing": """
        t = Transpose<perm=[0, 1, 3, 2]>(k)  s = MatMul(q, t)  zero = Constant<value_float=0.0>()
        out = Less(hidden, zero)  low = Constant<value_float=-inf>()  l = Where(out, low, s)  p = Softmax(l)
        w = Where(out, zero, p)  y = MatMul(w, v)""",
    "with weights that a mask keeps, as Keras has it with dropout": """
        s = Einsum<equation="abed,abcd->abce">(k, q)  l = Add(s, hidden)  p = Softmax(l)
        zero = Constant<value_float=0.0>()  kept = Greater(mask, zero)  w = Where(kept, p, zero)
        y = Einsum<equation="abce,abed->acbd">(w, v)""",
    "with heads merged into the batch and parted again": """
        three = Constant<value_ints=[6, -1, 16]>()  four = Constant<value_ints=[2, 3, 20, 35]>()
        flat = Constant<value_ints=[6, 20, 35]>()  a = Reshape(q, three)  b = Reshape(k, three)  c = Reshape(v, three)
        t = Transpose<perm=[0, 2, 1]>(b)  s = MatMul(a, t)  r = Reshape(s, four)  l = Add(r, mask)  f = Reshape(l, flat)
        p = Softmax(f)  y = MatMul(p, c)""",
    "transposed throughout": """
        t = Transpose<perm=[0, 1, 3, 2]>(q)  s = MatMul(k, t)  p = Softmax<axis=2>(s)
        u = Transpose<perm=[0, 1, 3, 2]>(v)  y = MatMul(u, p)""",
}
LOOKALIKES = {
    "a softmax over the queries": """
        t = Transpose<perm=[0, 1, 3, 2]>(k)  s = MatMul(q, t)  p = Softmax<axis=2>(s)  y = MatMul(p, v)""",
    "weights that change heads": """
        t = Transpose<perm=[0, 1, 3, 2]>(k)  s = MatMul(q, t)  p = Softmax(s)  u = Transpose<perm=[1, 0, 2, 3]>(p)
        four = Constant<value_ints=[2, 3, 20, 35]>()  w = Reshape(u, four)  y = MatMul(w, v)""",
    "weights that are rounded": """
        t = Transpose<perm=[0, 1, 3, 2]>(k)  s = MatMul(q, t)  p = Softmax(s)  i = Cast<to=6>(p)  w = Cast<to=1>(i)
        y = MatMul(w, v)""",
    "weights that are rounded to float8": """
        t = Transpose<perm=[0, 1, 3, 2]>(k)  s = MatMul(q, t)  p = Softmax(s)  i = Cast<to=19, saturate=0>(p)
        w = Cast<to=1>(i)  y = MatMul(w, v)""",
    "weights that are scaled as doubles": """
        t = Transpose<perm=[0, 1, 3, 2]>(k)  s = MatMul(q, t)  p = Softmax(s)  a = Cast<to=11>(p)  b = Cast<to=11>(mask)
        c = Mul(a, b)  w = Cast<to=1>(c)  y = MatMul(w, v)""",
    "integers without NaN": """
        t = Transpose<perm=[0, 1, 3, 2]>(k)  s = MatMul(q, t)  p = Softmax(s)  i = Cast<to=6>(p)  e = Equal(i, i)
        bad = Not(e)  zero = Constant<value=int32 {0}>()  u = Where(bad, zero, i)  w = Cast<to=1>(u)
        y = MatMul(w, v)""",
}


def spelled(text):
    feed = drawn(q=(2, 3, 20, 16), k=(2, 3, 35, 16), v=(2, 3, 35, 16), mask=(2, 1, 20, 35), hidden=(20, 35))
    feed["hidden"][3] = -np.inf
    nodes = onnx.parser.parse_graph(f"g () => () {{ {text} }}").node
    feed = {name: x for name, x in feed.items() if any(name in node.input for node in nodes)}
    return make_model(nodes, feed, opset=21), feed


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_is_fused(spelling, backend):
    check_fused(*spelled(SPELLINGS[spelling]), backend)


@pytest.mark.parametrize("backend", BACKENDS)
def test_attention_in_bfloat16_is_fused(backend):
    text = "t = Transpose<perm=[0, 1, 3, 2]>({1})  s = MatMul({0}, t)  p = Softmax(s)  {3} = MatMul(p, {2})"
    casts = "a = Cast<to=16>(q)  b = Cast<to=16>(k)  c = Cast<to=16>(v)"
    model, feed = spelled(f"{casts}  {text.format(*'abco')}  y = Cast<to=1>(o)")
    feed["q"] /= 4
    session = open_session(model, **BACKENDS[backend])
    assert_close(session.run(None, feed), run_onnxruntime(spelled(text.format(*"qkvy"))[0], feed), 2e-2)
    assert any(launch.kernel.startswith("attention") for launch in session.explain(feed).launches)


@pytest.mark.parametrize("text", LOOKALIKES.values(), ids=LOOKALIKES)
def test_what_only_looks_like_attention_keeps_its_meaning(text):
    model, feed = spelled(text)
    assert_close(open_session(model).run(None, feed), run_onnxruntime(model, feed))


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
def test_one_plan_serves_other_lengths(backend):
    session = open_session(attention(5, 6)[0], backend=backend)
    for queries, keys in ((5, 6), (40, 41), (35, 64), (100, 17)):
        model, feed = attention(queries, keys)
        assert_close(session.run(None, feed), run_onnxruntime(model, feed))


@pytest.mark.parametrize("name", ["avx512", "unknown gpu", "h100"])
def test_8192_tokens_need_no_memory_for_their_scores(name):
    feed = {side: np.broadcast_to(np.float32(0), (1, 4, 8192, 64)) for side in "qkv"}
    model = make_model([make_node("Attention", list("qkv"), ["y"], is_causal=1)], feed, opset=23)
    with recording():
        plan = compile_graph(lower_whole(model, feed), described_target(name))
    assert sum(tensor.size for tensor in plan.scratch) <= 3 * feed["q"].nbytes
