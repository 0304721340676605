import numpy as np
import pytest

from tests.operators.microsoft.contrib_cases import (
    assert_agree,
    assert_refused,
    contrib,
    evaluate,
    everywhere,
    instead,
    normal,
    steps,
)
from tests.operators.node_cases import Fed
from tests.support import run_onnxcl

# Scales without a common measure, so that no result lies on a tie.
A_SCALE, B_SCALE, Y_SCALE = np.float32([0.0313713, 0.0471931, 0.0593177])
BYTES = pytest.mark.parametrize("dtype", [np.uint8, np.int8])


def unary(op, x, **attributes):
    return contrib(op, x, A_SCALE, x.dtype.type(41), Y_SCALE, x.dtype.type(13), **attributes)


@everywhere
@BYTES
def test_elementwise_operators_agree_with_onnxruntime(run, dtype):
    x, y = steps(dtype, 2, 3, 8), steps(dtype, 3, 1)
    a, b, result = (x, A_SCALE, dtype(41)), (Fed(y), B_SCALE, dtype(7)), (Y_SCALE, dtype(13))
    assert_agree(
        run,
        *(contrib(op, *a, *b, *result) for op in ("QLinearAdd", "QLinearMul")),
        contrib("QLinearSigmoid", *a, np.float32(1 / 256), dtype(0)),
        contrib("QLinearSigmoid", x, A_SCALE, None, Y_SCALE, None),
        unary("QLinearLeakyRelu", x),
        unary("QLinearLeakyRelu", x, alpha=0.3),
        contrib("QLinearWhere", normal(3, 8) > 0, *a, *b, *result),
        contrib("QLinearConcat", *result, *a, Fed(x[:, :2]), *result, x[:, 1:], B_SCALE, dtype(7), axis=-2),
    )
    with_zeros = contrib("QLinearAdd", x, A_SCALE, dtype(0), y, B_SCALE, dtype(0), Y_SCALE, dtype(0))
    assert_agree(run, contrib("QLinearAdd", x, A_SCALE, None, y, B_SCALE, None, Y_SCALE), peer=instead(with_zeros))


@pytest.mark.parametrize("run", [evaluate, run_onnxcl])
def test_ties_go_the_way_that_they_do_in_onnxruntime(run):
    x, scale, one = steps(np.uint8, 2, 16, 2, 2), np.float32(2 / 255), np.uint8(255)
    a = x, scale, np.uint8(41)
    cases = [contrib("QLinearAdd", *a, one, scale / 2, np.uint8(0), scale, np.uint8(zero)) for zero in (0, 13)]
    cases.append(contrib("QLinearMul", *a, np.uint8(1), np.float32(0.5), np.uint8(0), scale, np.uint8(13)))
    assert_agree(run, *cases, contrib("QLinearGlobalAveragePool", *a, scale, np.uint8(13)))


@everywhere
@BYTES
def test_softmax_agrees_over_its_axes_and_opsets(run, dtype):
    x, zero = steps(dtype, 2, 3, 8), dtype(np.iinfo(dtype).min)
    cases = [
        contrib("QLinearSoftmax", x, B_SCALE, dtype(41), np.float32(scale), zero, opset=opset, **axis)
        for opset in (12, 13)
        for scale, axis in [(1 / 256, {}), (1 / 255, {"axis": 1}), (0.00613, {"axis": 0})]
    ]
    assert_agree(run, *cases)


@everywhere
@BYTES
def test_pools_agree_over_their_windows(run, dtype):
    x = steps(dtype, 2, 7, 6, 8)
    windows = [
        {"kernel_shape": [3, 2]},
        {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 0, 1, 2]},
        {"kernel_shape": [3, 2], "strides": [2, 2], "auto_pad": "SAME_LOWER"},
        {"kernel_shape": [2, 3], "strides": [2, 2], "ceil_mode": 1},
        {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 0, 1], "ceil_mode": 1},
    ]
    assert_agree(
        run,
        *(contrib("NhwcMaxPool", x, **window) for window in [*windows, {"kernel_shape": [2, 2], "dilations": [2, 1]}]),
        *(unary("QLinearGlobalAveragePool", image, channels_last=last) for image in (x, x[0]) for last in (0, 1)),
        *(
            unary("QLinearAveragePool", x, channels_last=last, count_include_pad=counts, **window)
            for window in windows
            for last, counts in [(0, 0), (1, 1)]
        ),
    )


@everywhere
def test_reduce_mean_follows_its_schema(run):
    x = steps(np.uint8, 2, 3, 8)
    means = [((x - 41.0) * A_SCALE).mean(axes, keepdims=keeps) for axes, keeps in [((0, 2), False), (1, True)]]
    expected = [(np.rint(mean / Y_SCALE) + 13).clip(0, 255).astype(np.uint8) for mean in means]
    cases = unary("QLinearReduceMean", x, axes=[0, -1], keepdims=0), unary("QLinearReduceMean", x, axes=[1], keepdims=1)
    assert_agree(run, *cases, peer=lambda model, feed: expected)


@everywhere
@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.uint16, np.int16])
def test_quantize_and_dequantize_agree_with_onnxruntime(run, dtype):
    forms = [((A_SCALE, dtype(41)), {}), ((abs(normal(8)) / 99, steps(dtype, 8)), {"axis": -1})]
    forms += [((abs(normal(3)) / 99, steps(dtype, 3)), {"axis": 1}), ((A_SCALE,), {})]
    assert_agree(
        run,
        *(contrib("QuantizeLinear", 3 * normal(2, 3, 8), *inputs, **axis) for inputs, axis in forms),
        *(contrib("DequantizeLinear", steps(dtype, 2, 3, 8), *inputs, **axis) for inputs, axis in forms),
        contrib("DequantizeLinear", steps(np.int32, 8), A_SCALE),
    )


def test_operands_and_zero_points_must_have_one_type():
    x = steps(np.uint8, 8)
    assert_refused(contrib("QLinearAdd", x, A_SCALE, None, x.view(np.int8), B_SCALE, None, Y_SCALE), "int8 values do")
    assert_refused(contrib("DequantizeLinear", x, A_SCALE, np.int8(0)), "zero point of type int8")
    assert_refused(contrib("QLinearConcat", Y_SCALE, x[0], x, A_SCALE, axis=0), "its scale and its zero point")
