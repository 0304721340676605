import numpy as np
import pytest

from onnxcl.errors import ModelError
from onnxcl.graph.primitives import Map
from tests.operators.packing import (
    Case,
    Fixed,
    assert_agree,
    assert_give,
    assert_serve_other_sizes,
    floats,
    normal,
    pack,
    run,
    run_reference,
)
from tests.support import lower_whole, run_onnxcl

STANDARD = [-1.3416408, -0.4472136, 0.4472136, 1.3416408]


def statistics(*shape):
    """A batch normalization's scale, bias, mean and variance."""
    return normal(*shape), normal(*shape, seed=1), normal(*shape, seed=2), abs(normal(*shape, seed=3))


def layers(x):
    scale, bias, *_ = statistics(x.shape[1])
    return [
        Case("BatchNormalization", x, *statistics(x.shape[1]), epsilon=0.1),
        Case("InstanceNormalization", x, scale, bias, epsilon=0.1),
        Case("GroupNormalization", x, scale, bias, num_groups=2, epsilon=0.1),
        Case("LayerNormalization", x, normal(x.shape[-1]), outputs=3),
        Case("LayerNormalization", x, normal(*x.shape[1:]), normal(*x.shape[1:], seed=1), axis=1, epsilon=0.1),
        Case("RMSNormalization", x, normal(*x.shape[2:]), axis=2, epsilon=0.1),
        Case("MeanVarianceNormalization", x, axes=[0, 2]),
        Case("LpNormalization", x, p=1, axis=1),
        Case("LpNormalization", x),
    ]


@pytest.mark.parametrize("shape", [(2, 6, 7), (2, 4, 3, 5), (1, 2, 3, 2, 3)])
def test_layers_agree_with_onnxruntime(shape):
    assert_agree(layers(normal(*shape)), opset=23)


def test_one_graph_serves_other_sizes():
    assert_serve_other_sizes(lambda n: [*layers(normal(n, 4, n, n)), Case("LRN", normal(n, 4, n, n), size=3)], 23)


def test_a_large_mean_does_not_cancel_the_variance():
    x, one, zero = floats(40000, 40001, 40002, 40003).reshape(1, 1, 4), floats(1), floats(0)
    assert_give(
        (Case("LayerNormalization", x, one, epsilon=0.0), [[STANDARD]]),
        (Case("InstanceNormalization", x, one, zero, epsilon=0.0), [[STANDARD]]),
        (Case("GroupNormalization", x, one, zero, num_groups=1, epsilon=0.0), [[STANDARD]]),
        (Case("MeanVarianceNormalization", x, axes=[2]), [[STANDARD]]),
    )


def test_the_squares_of_halves_do_not_overflow():
    x, one = np.float16([-3000, -1000, 1000, 3000]), np.float16([1])
    assert_give(
        (Case("LayerNormalization", x, one), STANDARD),
        (Case("RMSNormalization", x, one), STANDARD),
        (Case("LpNormalization", np.float16([3000, 4000])), [0.6, 0.8]),
        opset=23,
    )


def test_batch_normalization_with_fixed_statistics_is_a_multiplication_and_an_addition():
    graph = lower_whole(*pack([Case("BatchNormalization", normal(2, 3, 4), *map(Fixed, statistics(3)))], 15))
    assert [node.op for node in graph.nodes if node.inputs] == [Map("mul"), Map("add")]


def test_batch_normalization_in_training_updates_the_statistics():
    inputs = [(normal(*shape), *statistics(3)) for shape in [(5, 3), (2, 3, 4, 5)]]
    cases = [Case("BatchNormalization", *x, outputs=3, training_mode=1, momentum=0.7) for x in inputs]
    assert_agree(cases, 15, run_reference)


def test_batch_normalization_takes_vectors_and_mixed_types():
    parameters = floats(2), floats(1), np.float64([3]), np.float64([16])
    assert_give((Case("BatchNormalization", np.float16([3, 7]), *parameters, epsilon=0.0), [1, 3]))


def test_old_batch_normalization_has_statistics_for_each_position_and_trains_when_asked_for_them():
    assert_agree([Case("BatchNormalization", normal(2, 3, 4), *statistics(3, 4), spatial=0)], opset=7)
    one, zero = floats(1), floats(0)
    # The checker wants one output or five, and the fifth has no agreed meaning.
    model, feed = pack([Case("BatchNormalization", floats([1], [5]), one, zero, zero, one, outputs=4, momentum=0.5)], 9)
    model.graph.node[0].output.append("")
    np.testing.assert_allclose(np.concatenate(run_onnxcl(model, feed), None), [-1, 1, 1.5, 2.5, 3], rtol=1e-5)


def test_group_normalization_before_opset_21_scales_each_group():
    x = floats([1, 3, 10, 30])
    case = Case("GroupNormalization", x, floats(2, 3), floats(0, 10), num_groups=2, epsilon=0.0)
    assert_give((case, [[-2, 2, 7, 13]]), opset=18)


def test_lrn_reaches_further_up_when_its_size_is_even():
    assert_agree([Case("LRN", 9 * normal(2, 7, 3, 2), size=5, alpha=0.1, beta=0.6, bias=2.0)])
    assert_give((Case("LRN", floats([1, 2, 3]), size=2, alpha=2.0, beta=1.0, bias=0.0), [[1 / 5, 2 / 13, 3 / 9]]))


def test_a_zero_vector_normalizes_to_zero():
    assert_give((Case("LpNormalization", floats([0, 0], [3, -4])), [[0, 0], [0.6, -0.8]]))


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (Case("BatchNormalization", normal(2, 3), *statistics(2)), "must have shape"),
        (Case("GroupNormalization", normal(2, 3), normal(3), normal(3), num_groups=2), "do not split"),
        (Case("LayerNormalization", normal(1, 3), normal(2, 3)), "does not broadcast"),
        (Case("LpNormalization", normal(3), p=3), "1 or 2"),
        (Case("LRN", normal(3), size=3), "no channel axis"),
    ],
)
def test_an_invalid_node_is_an_error(case, reason):
    with pytest.raises(ModelError, match=reason):
        run(case)
