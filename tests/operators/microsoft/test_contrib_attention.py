import numpy as np
import onnx
import pytest

from onnxcl.graph.dims import recording, size_symbol
from onnxcl.graph.primitives import Concat, Spec
from onnxcl.graph.tensor import constant
from onnxcl.importer.lower import lower
from onnxcl.importer.model import Model
from tests.operators.microsoft.contrib_cases import (
    assert_agree,
    assert_agree_in_halves,
    assert_falls_back,
    assert_refused,
    contrib,
    everywhere,
    in_numpy,
    instead,
    ints,
    normal,
    steps,
)
from tests.operators.node_cases import Fed, pack
from tests.support import assert_close, lower_whole, open_session, run_onnxruntime

X, W, BIAS = normal(2, 3, 16), normal(16, 48) / 4, normal(48)
PAST = normal(2, 2, 2, 4, 8)  # keys and values, texts, heads, tokens, size


def masks(keys):
    """Every form that onnxruntime takes on a CPU, for 2 texts of 3 queries."""
    return [
        None,
        ints(keys, 2),
        ints(2, keys, 0, 3, 6, 0, keys, 2 * keys),
        (normal(2, keys) > -0.5).astype(np.int32) | (np.arange(keys) == 0),
        (normal(2, 3, keys) > 0).astype(np.int32) | (np.arange(keys) == 0),
        ints(keys - 1, keys, 1, 0),  # which MultiHeadAttention does not take
    ]


def fed(x):
    return None if x is None else Fed(x)


def attention(*inputs, **attributes):
    return contrib("Attention", *inputs, num_heads=2, **attributes)


def multi_head(*inputs, **attributes):
    return contrib("MultiHeadAttention", *inputs, num_heads=2, **attributes)


@everywhere
@pytest.mark.parametrize("past", [None, PAST], ids=["prompt", "cached"])
def test_attention_agrees_over_its_masks(run, past):
    keys = 3 if past is None else 7
    # A mild filter, since onnxruntime's choice to add it, and not to hide the key, would not show otherwise.
    cases = [
        attention(X, W, BIAS, fed(mask), fed(past), unidirectional=causal, mask_filter_value=-2.0, outputs=2)
        for mask in masks(keys)
        for causal in (0, 1)
    ]
    assert_agree(run, *cases)
    assert_agree_in_halves(run, *cases[6:8])


@everywhere
def test_attention_agrees_over_its_attributes(run):
    left_padding = ints([0, 0, 1], [1, 1, 1])
    assert_agree(
        run,
        attention(X, W, BIAS, masks(3)[3], scale=0.7),
        attention(X, W[:, :44], BIAS[:44], qkv_hidden_sizes=[12, 12, 20]),
        attention(X, W, BIAS, ints([0], [1])),
        attention(X[:, :1], W, BIAS, None, Fed(PAST), unidirectional=1, outputs=2),
        attention(X, W, BIAS, None, Fed(PAST[:, :, :, :0]), unidirectional=1, outputs=2),
        *(attention(X, W, BIAS, ints(3, 2), None, normal(*lead, 3, 3)) for lead in [(2, 2), (1, 2), (2, 1)]),
        *(
            attention(X, W, BIAS, Fed(left_padding), unidirectional=1, mask_filter_value=value)
            for value in (float(np.finfo(np.float32).min), -np.inf)
        ),
    )
    assert_agree(run, attention(X, W), peer=instead(attention(X, W, 0 * BIAS)))


@everywhere
def test_a_square_mask_is_read_at_the_rows_of_the_new_tokens(run):
    square = (normal(2, 1, 9, 9) > -0.5).astype(np.int32)
    same = attention(X, W, BIAS, square[:, 0, 4:7, :7], PAST, outputs=2)
    assert_agree(run, attention(X, W, BIAS, Fed(square), PAST, outputs=2), peer=instead(same))


@in_numpy
def neox_attention(x, w, bias, mask, past, *, num_heads, do_rotary, rotary_embedding_dim):
    q, k, v = (x @ w + bias).reshape(*x.shape[:2], 3, num_heads, -1).transpose(2, 0, 3, 1, 4)
    half = (rotary_embedding_dim or q.shape[3]) // 2
    turns = np.exp(1j * np.outer(past.shape[3] + np.arange(x.shape[1]), 10000 ** (-np.arange(half) / half)))
    for heads in (q, k):
        pairs = (heads[..., :half] + 1j * heads[..., half : 2 * half]) * turns
        heads[..., :half], heads[..., half : 2 * half] = pairs.real, pairs.imag
    present = np.concatenate([past, [k, v]], 3)
    powers = np.exp(q @ present[0].swapaxes(2, 3) / np.sqrt(q.shape[3]))
    return [(powers / powers.sum(3, keepdims=True) @ present[1]).swapaxes(1, 2).reshape(x.shape), present]


@everywhere
def test_rotary_attention_turns_queries_and_keys_as_gpt_neox_does(run):
    cases = [attention(X, W, BIAS, None, PAST, do_rotary=1, rotary_embedding_dim=n, outputs=2) for n in (0, 4)]
    assert_agree(run, *cases, peer=neox_attention)


@everywhere
def test_quantized_attention_agrees_with_onnxruntime(run):
    x, bias, scale = steps(np.uint8, 2, 3, 16), BIAS, np.float32(0.011)
    cases = [
        contrib("QAttention", x, w, bias, scale, w_scale, mask, x_zero, w_zero, past, num_heads=2, **attributes)
        for w, w_scale, x_zero, w_zero in [
            (steps(np.int8, 16, 48), scale, None, None),
            (steps(np.uint8, 16, 48), abs(BIAS) / 100, np.uint8(60), steps(np.uint8, 48)),
        ]
        for mask, past, attributes in [(ints(3, 2), None, {}), (None, PAST, {"unidirectional": 1, "outputs": 2})]
    ]
    assert_agree(run, *cases)


K, V = normal(2, 5, 16), normal(2, 5, 16, seed=1)


@everywhere
def test_multi_head_attention_agrees_over_its_masks(run):
    cases = [
        multi_head(
            X,
            Fed(K[:, :keys]),
            Fed(V[:, :keys]),
            BIAS,
            fed(mask),
            unidirectional=causal,
            mask_filter_value=-2.0,
            outputs=3,
        )
        for keys, causal in [(5, 0), (3, 1)]
        for mask in masks(keys)[:-1]
    ]
    assert_agree(run, *cases)
    assert_agree_in_halves(run, *cases[6:8])


@everywhere
def test_multi_head_attention_agrees_over_its_inputs(run):
    new, past = (Fed(K[:, :3]), Fed(V[:, :3])), (Fed(PAST[0]), Fed(PAST[1]))
    assert_agree(
        run,
        multi_head(X, K, V, scale=0.7),
        multi_head(X, K, normal(2, 5, 12), BIAS[:44]),
        multi_head(X[:, :1], K, V, unidirectional=1),
        multi_head(X, *past, BIAS),
        multi_head(X, *past, None, ints(4, 2), normal(1, 2, 3, 4)),
        multi_head(X, *new, BIAS, masks(7)[3], normal(2, 1, 3, 7), *past, unidirectional=1, outputs=3),
        multi_head(X, K, V, None, None, None, *past, outputs=3),
    )


@everywhere
def test_the_fourth_output_holds_the_masked_scores(run):
    model, feed = pack([multi_head(X, K, V, BIAS, masks(5)[3], mask_filter_value=-2.0, outputs=4)], 21)
    model.graph.output[3].type.tensor_type.elem_type = onnx.TensorProto.FLOAT  # which onnxruntime cannot infer
    assert_close(run(model, feed), run_onnxruntime(model, feed))


@everywhere
def test_packed_inputs_mean_the_same_as_separate_ones(run):
    def packed(*parts):
        return np.stack([x.reshape(*x.shape[:2], 2, 8) for x in parts], 3)

    k, v = K[:, :3], V[:, :3]
    cases = multi_head(packed(X, k, v), None, None, BIAS), multi_head(X, Fed(packed(K, V)))
    assert_agree(run, *cases, peer=instead(multi_head(X, k, v, BIAS), multi_head(X, K, V)))


def test_attention_runs_in_the_fused_kernel():
    x, w, mask, past = normal(2, 32, 64), normal(64, 192) / 8, np.ones((2, 48), np.int32), normal(2, 2, 2, 16, 32)
    mask[0, 40:] = 0
    cases = [
        attention(x, w, normal(192), Fed(mask), Fed(past), unidirectional=1, outputs=2),
        multi_head(x, Fed(x), Fed(x), normal(192), Fed(ints(48, 40)), normal(1, 2, 32, 48), *map(Fed, past), outputs=3),
    ]
    model, feed = pack(cases, 21)
    session = open_session(model)
    assert_close(session.run(None, feed), run_onnxruntime(model, feed))
    report = session.explain(feed)
    for node in report.nodes:
        assert any("attention" in report.launches[number].kernel for number in node.launches), str(report)


def test_one_lowering_serves_every_length_of_the_past():
    def cases(past):
        cache, mask = normal(2, 2, 2, past, 8), np.ones((2, past + 3), np.int32)
        return [
            attention(X, W, BIAS, Fed(mask), Fed(cache), unidirectional=1, outputs=2),
            multi_head(X, X, X, BIAS, Fed(mask), None, *map(Fed, cache), unidirectional=1, outputs=3),
        ]

    model, feed = pack(cases(11), 21)
    sizes = {11: size_symbol("past", 11), 14: size_symbol("total", 14)}
    specs = {name: Spec(tuple(sizes.get(size, size) for size in x.shape), x.dtype) for name, x in feed.items()}
    with recording() as guards:
        graph = lower(Model(model), specs, lambda name, sizes: constant(feed[name])).graph
    model, feed = pack(cases(20), 21)
    assert [guard for guard in guards if not guard.holds({"past": 20, "total": 23})] == []
    results = graph.evaluate(feed, {"past": 20, "total": 23})
    assert_close([results[output.name] for output in model.graph.output], run_onnxruntime(model, feed))


def test_a_present_is_the_past_input_with_the_new_tokens_after_it():
    past = Fed(PAST[0]), Fed(PAST[1])
    cases = attention(X, W, BIAS, None, Fed(PAST), outputs=2), multi_head(X, K, V, BIAS, None, None, *past, outputs=3)
    outputs = lower_whole(*pack(cases, 21)).outputs
    for present, name, axis in [("y0_1", "x0_4", 3), ("y1_1", "x1_6", 2), ("y1_2", "x1_7", 2)]:
        assert (outputs[present].op, outputs[present].inputs[0].op.name) == (Concat(axis), name)


def test_forms_that_onnxruntimes_providers_read_differently_fall_back():
    assert_falls_back(multi_head(X, K, V, unidirectional=1), "differ in number")
    assert_falls_back(attention(X, W, BIAS, None, PAST, None, ints(1), past_present_share_buffer=1), "shares its")
    assert_falls_back(multi_head(X, K, V, None, None, None, *PAST, ints(1)), "shares its")


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (attention(X, W[:, :47]), "47 columns do not split"),
        (attention(X, W, BIAS, ints(1, 2, 3)), "has 2, 4 or 8 entries, not 3"),
        (attention(X, W, BIAS, masks(3)[3], PAST), r"the mask has shape \(2, 3\) instead of \(2, 7\)"),
        (attention(X, W, BIAS, None, PAST[:, :1, :, :0]), "a past of shape"),
        (multi_head(X, K[:1], V[:1]), "do not fit together"),
        (multi_head(X, K, V, None, None, None, PAST[0]), "go together"),
        (multi_head(X), "a query without a key must have 5 axes"),
    ],
)
def test_inputs_that_do_not_fit_are_refused(case, message):
    assert_refused(case, message)
