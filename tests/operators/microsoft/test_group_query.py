import numpy as np
import pytest

from onnxcl.errors import InputError
from tests.backends import on_backends
from tests.operators.microsoft.contrib_cases import assert_falls_back, assert_refused, contrib, evaluate, ints, normal
from tests.operators.node_cases import Fed, pack
from tests.support import assert_close, open_session, run_onnxruntime

INPUTS = (
    *("query", "key", "value", "past_key", "past_value", "last", "total", "cos", "sin", "position_ids", "bias"),
    *("sinks", "key_scale", "value_scale", "query_gain", "key_gain", "counts"),
)
KNOWN = ("cos", "sin", "sinks", "query_gain", "key_gain")


def attention(tokens, lengths, *, heads=(4, 2), size=16, rows=None, packed=False, rotated=0, dtype="f4", **more):
    """`lengths` are each sample's, with its new tokens. The cache has `rows`, and NaN in those that are unused."""
    batch, total, (queries, keys) = len(lengths), max(*lengths, tokens), heads
    q, k, v = (normal(batch, tokens, count * size, seed=n) for n, count in enumerate((queries, keys, keys)))
    given = {"query": np.concatenate([q, k, v], 2)} if packed else {"query": q, "key": k, "value": v}
    given |= {"last": ints(*lengths) - 1, "total": np.array(total, np.int32)}
    for seed, name in enumerate(("past_key", "past_value")):
        given[name] = normal(batch, keys, total - tokens if rows is None else rows, size, seed=seed + 3)
        for sample, length, count in zip(given[name], lengths, more.get("counts", [tokens] * batch), strict=True):
            sample[:, max(length - count, 0) :] = np.nan
    if rotated:
        angles = normal(total + 20, rotated // 2)
        given |= {"cos": np.cos(angles), "sin": np.sin(angles)}
        more["do_rotary"] = 1
    given |= {name: more.pop(name) for name in INPUTS if name in more}
    given = {name: x.astype(dtype) if x.dtype.kind == "f" else x for name, x in given.items() if x is not None}
    inputs = [given.get(name) if name in KNOWN or name not in given else Fed(given[name]) for name in INPUTS]
    while inputs[-1] is None:
        inputs.pop()
    return contrib("GroupQueryAttention", *inputs, **{"outputs": 3, "num_heads": queries, "kv_num_heads": keys} | more)


def specified(case, results):
    """Without the rows of padding, and those of the cache beyond each sample's length."""
    given = dict(zip(INPUTS, case.inputs, strict=False))
    lengths = given["last"].value + 1
    counts = given["counts"].value if "counts" in given else lengths
    y, keys, values = (x.copy() for x in results[:3])
    for sample, (length, count) in enumerate(zip(lengths, counts, strict=True)):
        y[sample, count:] = keys[sample, :, length:] = values[sample, :, length:] = 0
    assert np.isfinite(y).all()
    return [y, keys, values, *results[3:]]


def assert_agree(run, cases, tolerance=1e-5):
    model, feed = pack(cases, 21)
    ours, theirs = iter(run(model, feed)), iter(run_onnxruntime(model, feed))
    for number, case in enumerate(cases):
        try:
            pair = (specified(case, [next(results) for _ in range(case.outputs)]) for results in (ours, theirs))
            assert_close(*pair, tolerance)
        except AssertionError as error:
            error.add_note(f"case {number}: {case.attributes}")
            raise


def on_device(options, *, donates):
    def run(model, feed):
        session = open_session(model, **options)
        caches = [name for node in model.graph.node for name in node.input[3:5] if name and donates]
        results = session.execute(feed, donate=caches)
        plan = session._latest[0].variant.executable.plan
        assert len(plan.in_place) == len(caches)
        assert any(name.startswith(("attention", "relay", "bundle")) for name in plan.kernels)
        return [y.numpy() for y in results.values()]

    return run


# A first prompt, a ragged one, a token, ragged tokens, and a further prompt.
CALLS = [(5, [5]), (5, [5, 3]), (1, [40]), (1, [9, 40, 1]), (3, [40])]
FORMS = {
    "plain": {},
    "packed": {"packed": True, "scale": 0.1},
    "rotary": {"rotated": 16},
    "partly rotary": {"rotated": 16, "size": 32, "packed": True},
    "interleaved": {"rotated": 16, "size": 32, "rotary_interleaved": 1},
    "window": {"local_window_size": 3},
    "window of one": {"local_window_size": 1},
    "soft cap": {"softcap": 1.5},
    "sinks": {"sinks": normal(4), "local_window_size": 4},
    "smooth": {"smooth_softmax": 1},
    "not causal": {"causal": 0},
    "preallocated": {"rows": 48, "rotated": 16},
}


@pytest.mark.parametrize("form", FORMS)
def test_it_agrees_over_its_attributes(form):
    assert_agree(evaluate, [attention(*call, **FORMS[form]) for call in CALLS])


def with_other_inputs():
    return [
        attention(5, [5, 2], past_key=None, past_value=None, rotated=16),
        attention(5, [5, 5], rotated=16, position_ids=np.arange(10).reshape(2, 5) + 3),
        attention(1, [9, 40], rotated=16, position_ids=np.array([[50], [2]])),
        attention(3, [40], rotated=16, position_ids=np.array([[7, 1, 30]])),
        attention(5, [5, 4], bias=normal(2, 4, 5, 5)),
        attention(1, [40, 9], bias=normal(1, 4, 1, 40), softcap=2.0),
        attention(3, [9], bias=normal(1, 1, 3, 9), rows=12),
        attention(4, [9, 2, 6], counts=ints(4, 2, 0), rows=12, rotated=16, local_window_size=3),
        attention(1, [9, 5], counts=ints(1, 0), rows=12),
    ]


def test_it_agrees_over_its_inputs():
    assert_agree(evaluate, with_other_inputs())


@pytest.mark.parametrize("kind", [1, 2], ids=["scores", "weights"])
def test_it_gives_the_products_of_queries_and_keys(kind):
    cases = [attention(*call, outputs=4, qk_output=kind, softcap=2.0) for call in [(5, [5]), (1, [9]), (3, [9])]]
    if kind == 1:
        assert_falls_back(cases[0], "first 3 output")
    else:
        assert_agree(evaluate, cases)


def test_norms_come_before_the_rotation():
    """onnxruntime has them only on GPUs, so it is given what they yield."""
    gains, epsilons = (normal(16), normal(16, seed=1)), (0.5, 0.25)
    fused = attention(
        3, [9], rotated=16, query_gain=gains[0], key_gain=gains[1], qk_norm_epsilon=0.5, k_norm_epsilon=0.25
    )
    heads = [x.value.reshape(1, 3, -1, 16) for x in fused.inputs[:2]]
    q, k = (
        (x * gain / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon)).reshape(1, 3, -1)
        for x, gain, epsilon in zip(heads, gains, epsilons, strict=True)
    )
    expected = run_onnxruntime(*pack([attention(3, [9], rotated=16, query=q, key=k)], 21))
    assert_close(evaluate(*pack([fused], 21)), expected)


@on_backends("cpu", "gpu")
def test_a_ragged_step_ignores_what_unused_rows_hold(options):
    case = attention(1, [9, 70, 1], rows=80, packed=True, rotated=16, size=32, local_window_size=40, softcap=3.0)
    assert_agree(on_device(options, donates=True), [case])


@pytest.mark.slow
@on_backends()
@pytest.mark.parametrize("donates", [False, True], ids=["kept", "donated"])
def test_its_kernels_agree_over_the_forms(options, donates):
    cases = [attention(*CALLS[(n + donates) % len(CALLS)], **form) for n, form in enumerate(FORMS.values())]
    assert_agree(on_device(options, donates=donates), cases + with_other_inputs()[donates::2])


@pytest.mark.slow
@on_backends()
def test_its_kernels_take_any_head(options):
    shapes = [(48, (3, 3)), (64, (16, 1)), (80, (7, 1)), (128, (10, 2)), (256, (2, 1))]
    cases = [attention(1, [300, 77], size=size, heads=heads, rotated=16) for size, heads in shapes]
    assert_agree(on_device(options, donates=True), [*cases, attention(20, [50], size=80), attention(2, [99], size=40)])


@pytest.mark.slow
@on_backends()
def test_its_kernels_take_halves(options):
    cases = [attention(*call, dtype="f2", rotated=16, size=32, packed=True) for call in CALLS[1:]]
    assert_agree(on_device(options, donates=True), cases, 3e-3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_heads": 3}, "3 heads on 2"),
        ({"kv_num_heads": 0}, "4 heads on 0"),
        ({"value": None}, "key and value go together"),
        ({"value": normal(1, 3, 16)}, "the split value"),
        ({"past_value": None}, "go together"),
        ({"query_gain": normal(16)}, "go together"),
        ({"past_key": normal(1, 2, 6, 8)}, "cache of shape"),
        ({"past_value": normal(1, 2, 20, 16)}, "past_value"),
        ({"last": ints(8, 8)}, "seqlens_k has shape"),
        ({"total": np.array(2, np.int32)}, "a total of at least"),
        ({"do_rotary": 1}, "needs cos_cache"),
        ({"rotated": 32}, "needs cos_cache"),
        ({"rotated": 16, "position_ids": np.arange(2)[None]}, "position_ids"),
        ({"bias": normal(1, 3, 3, 9)}, "attention_bias"),
        ({"bias": normal(1, 4, 3, 5)}, "attention_bias"),
        ({"sinks": normal(3)}, "head_sink"),
        ({"causal": 0, "local_window_size": 2}, "local_window_size"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_bad_node_is_refused(changes, message):
    assert_refused(attention(3, [9], **changes), message)


def test_a_quantised_or_windowed_cache_falls_back():
    assert_falls_back(attention(1, [9], sliding_window_cache=1, local_window_size=8), "only a window")
    assert_falls_back(attention(1, [9], k_quant_type="PER_TENSOR"), "quantised")


@pytest.mark.slow
@pytest.mark.parametrize("donates", [False, True], ids=["kept", "donated"])
def test_a_length_beyond_the_cache_is_reported(donates):
    model, feed = pack([attention(1, [40, 40])], 21)
    for last in (40, -1, 2**31 - 1):
        with pytest.raises(InputError, match="out of range"):
            on_device({}, donates=donates)(model, feed | {"x0_5": ints(39, last)})
