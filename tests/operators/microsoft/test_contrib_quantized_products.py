import numpy as np
import pytest

from tests.operators.microsoft.contrib_cases import (
    assert_agree,
    assert_falls_back,
    assert_refused,
    contrib,
    everywhere,
    normal,
    steps,
)

SCALE, SCALES, BIAS = np.float32(0.0137), abs(normal(6)) / 50, normal(6)
OPERANDS = pytest.mark.parametrize(("left", "right"), [(np.uint8, np.uint8), (np.uint8, np.int8), (np.int8, np.int8)])


@everywhere
@OPERANDS
def test_products_with_float_results_agree_with_onnxruntime(run, left, right):
    a, b, batched = steps(left, 2, 3, 8), steps(right, 8, 6), steps(right, 2, 8, 6)
    assert_agree(
        run,
        contrib("MatMulIntegerToFloat", a, b, SCALE, SCALE),
        contrib("MatMulIntegerToFloat", a, b, SCALE, SCALES, left(9), steps(right, 6), BIAS),
        contrib("MatMulIntegerToFloat", a, b, SCALES, SCALE, left(9), right(3), BIAS),
        contrib("MatMulIntegerToFloat", a, b, abs(normal(2, 3, 1)), SCALES),
        contrib("MatMulIntegerToFloat", a, batched, SCALE, abs(normal(2, 1, 6)), left(9), steps(right, 2, 1, 6)),
        contrib("DynamicQuantizeMatMul", normal(2, 3, 8), b, SCALE),
        contrib("DynamicQuantizeMatMul", normal(8), b, SCALES, steps(right, 6), BIAS),
        contrib("DynamicQuantizeMatMul", 0 * normal(3, 8), b, SCALE, right(3), BIAS),
    )


@everywhere
@OPERANDS
def test_qgemm_agrees_with_onnxruntime(run, left, right):
    a, b, c = steps(left, 3, 8), steps(right, 8, 6), (1000 * normal(3, 6)).astype(np.int32)
    cases = [
        contrib("QGemm", a, SCALE, left(9), b, *weights, bias, *result, alpha=0.7)
        for weights, bias in [((SCALE, right(3)), None), ((SCALES, steps(right, 6)), c[0]), ((SCALE, right(3)), c)]
        for result in [(), (np.float32(0.043), left(20))]
    ]
    assert_agree(run, *cases, contrib("QGemm", a.T, SCALE, left(9), b.T, SCALES, steps(right, 6), transA=1, transB=1))


@everywhere
@OPERANDS
def test_qlinear_conv_agrees_in_both_layouts(run, left, right):
    rest = SCALE, left(9), steps(right, 6, 2, 3, 2), SCALES, right(0), np.float32(0.11), left(20), steps(np.int32, 6)
    window = {"group": 2, "pads": [1, 0, 2, 1], "strides": [2, 1]}
    assert_agree(
        run,
        contrib("QLinearConv", steps(left, 2, 4, 6, 5), *rest, **window),
        contrib("QLinearConv", steps(left, 2, 6, 5, 4), *rest, channels_last=1, **window),
    )


def test_forms_that_the_schemas_leave_open_fall_back():
    a, b, zero = steps(np.uint8, 3, 8), steps(np.uint8, 8, 6), np.uint8(0)
    assert_falls_back(contrib("MatMulIntegerToFloat", a, b, SCALE, SCALE, a[0]), "several zero points")
    assert_falls_back(contrib("QGemm", a, SCALE, zero, b, SCALE, zero, None, SCALE), "only together")


def test_a_scalar_is_no_operand():
    assert_refused(contrib("DynamicQuantizeMatMul", normal(3, 8), np.int8(1), SCALE), "not both vectors or matrices")
