from math import inf, log, nan

import numpy as np
import pytest

from onnxcl.errors import ModelError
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
from tests.support import run_onnxruntime

PLAIN = """Relu LeakyRelu ThresholdedRelu Elu Selu Celu Gelu Sigmoid HardSigmoid HardSwish Softplus Mish Softsign Shrink
Softmax LogSoftmax Hardmax"""
SOFTMAXES = ["Softmax", "LogSoftmax", "Hardmax"]


def activations(x):
    return [
        *(Case(name, x) for name in PLAIN.split()),
        *(Case(name, x, alpha=1.7) for name in ["LeakyRelu", "ThresholdedRelu", "Elu", "Celu"]),
        Case("Selu", x, alpha=2.0, gamma=3.0),
        Case("HardSigmoid", x, alpha=0.5, beta=0.6),
        Case("Gelu", x, approximate="tanh"),
        Case("Shrink", x, bias=0.25, lambd=1.0),
        Case("PRelu", x, normal(x.shape[-2], 1, dtype=x.dtype)),
    ]


def test_activations_agree_with_onnxruntime():
    assert_agree(activations(3 * normal(2, 3, 19)))


def test_halves_give_the_rounded_float32_result():
    x = 3 * normal(2, 3, 19, dtype=np.float16)
    expected = run_in_float32(activations(x))
    assert_give(*zip(activations(x), (y.astype(np.float16) for y in expected), strict=True), tolerance=1e-3)


def run_in_float32(cases):
    widened = [Case(c.operator, *(x.astype(np.float32) for x in c.inputs), **c.attributes) for c in cases]
    return run_onnxruntime(*pack(widened, 21))


def test_swish_and_the_gated_units_agree_with_the_reference():
    a, b = 3 * normal(4, 9), normal(4, 9, seed=1)
    cases = [Case("Swish", a), Case("Swish", a, alpha=1.7), Case("SwiGLU", a, b, alpha=0.5), Case("GeGLU", a, b)]
    assert_agree([*cases, Case("GeGLU", a, b, approximate="tanh")], 29, run_reference)


def test_nan_is_not_dropped():
    x = floats(nan, -1, 2)
    assert_give(
        (Case("Relu", x), [nan, 0, 2]),
        (Case("LeakyRelu", x, alpha=0.5), [nan, -0.5, 2]),
        (Case("HardSigmoid", x), [nan, 0.3, 0.9]),
        (Case("Softmax", x), [nan, nan, nan]),
        (Case("LogSoftmax", x), [nan, nan, nan]),
    )


def test_large_inputs_do_not_overflow():
    x = floats(-1e30, -200, 200, 1e30)
    rectifiers = [Case(name, x) for name in ["Softplus", "Mish", "Swish", "Gelu"]] + [
        Case("Gelu", x, approximate="tanh")
    ]
    *ramps, sigmoid, elu, softmax = run(*rectifiers, Case("Sigmoid", x), Case("Elu", x), Case("Softmax", x), opset=24)
    for y in ramps:
        np.testing.assert_allclose(y, [0, 0, 200, 1e30], rtol=1e-6, atol=1e-30)
    np.testing.assert_allclose([sigmoid, elu, softmax], [[0, 0, 1, 1], [-1, -1, 200, 1e30], [0, 0, 0, 1]], 1e-6, 1e-30)


def test_small_results_keep_their_digits():
    results = run(Case("Elu", floats(-1e-9)), Case("Softplus", floats(-30)), Case("LogSoftmax", floats(0, -30)))
    np.testing.assert_allclose([y[0] for y in results], [-1e-9, 9.357623e-14, -9.357623e-14], rtol=1e-5)


def test_softmax_before_opset_13_flattens_from_the_axis_on():
    zeros = np.zeros((2, 3, 4), np.float32)
    assert_give((Case("Softmax", zeros), zeros + np.float32(1 / 12)), opset=11)


@pytest.mark.parametrize("opset", [7, 11, 13])
def test_softmaxes_agree_with_onnxruntime_on_every_axis(opset):
    x = normal(3, 4, 5).round()
    assert_agree([Case(name, x, axis=axis) for name in SOFTMAXES for axis in (0, 1, 2, -1)], opset)


def test_softmaxes_take_ties_masks_and_empty_tensors():
    x, empty = floats(1e4, -inf, 1e4), normal(2, 0)
    assert_give(
        (Case("Softmax", x), [0.5, 0, 0.5]),
        (Case("LogSoftmax", x), [-log(2), -inf, -log(2)]),
        (Case("Hardmax", x), [1, 0, 0]),
        *((Case(name, empty), empty) for name in SOFTMAXES),
    )


def test_integers_are_rectified_and_shrunk_exactly():
    x = np.int64([-(2**60) - 1, -1, 1, 2**60 + 1])
    assert_give(
        (Case("Relu", x), [0, 0, 1, 2**60 + 1]),
        (Case("PRelu", x, np.int64([2])), [-(2**61) - 2, -2, 1, 2**60 + 1]),
        (Case("Shrink", x, bias=2.0, lambd=1.5), [-(2**60) + 1, 0, 0, 2**60 - 1]),
        (Case("Shrink", np.uint8([0, 2, 200]), bias=0.5, lambd=1.5), [0, 1, 199]),
    )


@pytest.mark.parametrize(("opset", "mask_type"), [(7, np.float32), (10, np.bool_), (22, np.bool_)])
def test_dropout_keeps_everything_outside_training(opset, mask_type):
    y, mask = run(Case("Dropout", floats(1, 2), outputs=2), opset=opset)
    assert (y.tolist(), mask.tolist(), mask.dtype) == ([1, 2], [1, 1], mask_type)


def test_dropout_in_training_drops_nothing_at_a_ratio_of_zero():
    assert_give((Case("Dropout", floats(1, 2), Fixed(np.float32(0)), Fixed(True)), [1, 2]))


@pytest.mark.parametrize("opset", [11, 13])
def test_one_softmax_graph_serves_other_sizes(opset):
    assert_serve_other_sizes(lambda n: [Case(name, normal(n, n, 3), axis=1) for name in SOFTMAXES], opset)


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (Case("Softmax", normal(2), axis=1), "out of range"),
        (Case("Gelu", normal(2), approximate="fast"), "approximate"),
        (Case("PRelu", normal(2), normal(3, 2)), "does not broadcast"),
        (Case("SwiGLU", normal(2), normal(1)), "one shape"),
    ],
)
def test_an_invalid_node_is_an_error(case, reason):
    with pytest.raises(ModelError, match=reason):
        run(case, opset=28)
