import pytest

from tests.operators.packing import Case, assert_agree, assert_serve_other_sizes, normal, run_reference


def convolutions(length):
    x = normal(2, 3, length)
    return [
        Case("CausalConvWithState", x, normal(3, 1, 4), outputs=2),
        Case("CausalConvWithState", x, normal(3, 1, 1), normal(3), outputs=2),
        Case(
            "CausalConvWithState", x, normal(3, 1, 3), None, normal(2, 3, 4), dilation=2, activation="silu", outputs=2
        ),
    ]


def attentions(steps):
    def case(rule, queries, values, past, decay, beta, **attributes):
        inputs = [normal(2, steps, queries * 3), normal(2, steps, 6, seed=1) / 2, normal(2, steps, values * 5)]
        inputs.append(normal(2, values, 3, 5) if past else None)
        inputs += [-abs(normal(2, steps, size)) / 2 if size else None for size in (decay, beta)]
        return Case("LinearAttention", *inputs, q_num_heads=queries, kv_num_heads=2, update_rule=rule, **attributes)

    return [
        case("gated_delta", 4, 2, True, 6, 2, outputs=3),
        case("delta", 2, 4, False, 0, 1, v_num_heads=4, outputs=2),
        case("gated", 2, 2, True, 2, 0, scale=0.3, outputs=2),
        case("linear", 2, 2, False, 0, 0, outputs=2),
    ]


@pytest.mark.slow
@pytest.mark.parametrize("steps", [0, 1, 6])
def test_outputs_and_states_agree_with_the_reference(steps):
    assert_agree(convolutions(steps) + attentions(steps), 29, run_reference)


def test_one_graph_serves_other_lengths():
    assert_serve_other_sizes(lambda n: convolutions(n) + attentions(n), 29, run_reference)
