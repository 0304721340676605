import numpy as np
import pytest

from onnxcl.errors import ModelError
from tests.operators.packing import (
    Case,
    assert_agree,
    assert_give,
    assert_serve_other_sizes,
    floats,
    normal,
    run,
    run_reference,
)

Q, K, V = normal(2, 4, 3, 8), normal(2, 2, 5, 8), normal(2, 2, 5, 6)


def test_grouped_heads_masks_and_scales_agree_with_the_reference():
    flat = normal(2, 3, 32), normal(2, 5, 8), normal(2, 5, 6)
    cases = [
        Case("Attention", Q, K, V),
        Case("Attention", Q, K, V, normal(4, 3, 5), scale=0.2, softcap=1.5),
        Case("Attention", Q, K, V, normal(2, 1, 3, 5) > -0.5, is_causal=1),
        Case("Attention", Q, K, V, normal(3, 4), softmax_precision=11),
        Case("Attention", *flat, q_num_heads=4, kv_num_heads=1),
    ]
    assert_agree(cases, 24, run_reference)


def test_a_cache_shifts_the_causal_frontier_and_the_window():
    past, lengths = (normal(2, 2, 4, 8), normal(2, 2, 4, 6)), np.int64([2, 4])
    cases = [
        Case("Attention", Q, K, V, None, *past, outputs=3, is_causal=1),
        Case("Attention", Q, K, V, None, *past, outputs=3, left_window_size=2, right_window_size=1),
        Case("Attention", Q, K, V, None, None, None, lengths),
        Case("Attention", Q, K, V, None, None, None, lengths, is_causal=1, left_window_size=1),
    ]
    assert_agree(cases, 25, run_reference)


def test_the_fourth_output_shows_the_chosen_step():
    cases = [
        Case("Attention", Q, K, V, normal(3, 5), outputs=4, softcap=2.0, qk_matmul_output_mode=m) for m in range(4)
    ]
    # Mode 0 is the raw product, says the specification. onnxruntime follows it; onnx.reference applies the cap.
    assert_agree(cases, 23)


def test_a_query_that_sees_no_key_gives_zeros():
    x, mask = floats(1, 2).reshape(1, 1, 2, 1), np.bool_([[0, 0], [0, 1]])
    assert_give((Case("Attention", x, x, x, mask), [[[[0], [2]]]]), opset=23)


def rotations(tokens):
    x, positions = normal(2, 3, tokens, 8), np.arange(2 * tokens).reshape(2, tokens) % 7
    table, per_token = (normal(7, 4), normal(7, 4, seed=1)), (normal(2, tokens, 2), normal(2, tokens, 2, seed=1))
    return [
        Case("RotaryEmbedding", x, *table, positions),
        Case("RotaryEmbedding", x, *per_token, rotary_embedding_dim=4, interleaved=1),
        Case("RotaryEmbedding", normal(2, tokens, 24), *table, positions, num_heads=3, interleaved=1),
    ]


def test_rotary_embeddings_agree_with_onnxruntime():
    assert_agree(rotations(5), 23)


def test_one_graph_serves_other_lengths():
    def cases(n):
        past = normal(2, 2, n, 8), normal(2, 2, n, 6)
        return [
            Case("Attention", Q, K, V, None, *past, outputs=3, is_causal=1),
            Case("Attention", normal(2, 4, n, 8), *past, normal(n, n), is_causal=1),
            *rotations(n),
        ]

    assert_serve_other_sizes(cases, 23, run_reference)


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (Case("Attention", normal(2, 3, 3, 8), K, V), "do not fit together"),
        (Case("Attention", Q, K, V, None, K), "go together"),
        (Case("Attention", normal(2, 3, 8), normal(2, 3, 8), normal(2, 3, 8)), "does not split"),
        (Case("RotaryEmbedding", Q, normal(2, 3, 3), normal(2, 3, 3)), "4 angles"),
    ],
)
def test_an_invalid_node_is_an_error(case, reason):
    with pytest.raises(ModelError, match=reason):
        run(case, opset=23)
