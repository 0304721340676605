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
    integers,
    normal,
    run,
)

SHAPES = [((5,), (5,)), ((5,), (2, 5, 3)), ((2, 3, 5), (5,)), ((7, 5), (5, 3)), ((2, 1, 3, 5), (4, 5, 2))]


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32, np.int64])
def test_matmul_agrees_with_numpy_on_vectors_and_batches(dtype):
    pairs = [((9 * normal(*a)).astype(dtype), (9 * normal(*b, seed=1)).astype(dtype)) for a, b in SHAPES]
    assert_give(*((Case("MatMul", a, b), a @ b) for a, b in pairs), tolerance=1e-5)


def test_an_empty_inner_size_gives_zeros():
    a, b = normal(4, 0), normal(0, 4)
    assert_give(
        (Case("MatMul", a, b), np.zeros((4, 4), np.float32)),
        (Case("Gemm", a, b, floats(2)), np.full((4, 4), 2, np.float32)),
    )


def test_gemm_agrees_with_onnxruntime_on_every_attribute():
    a, b = normal(3, 5), normal(5, 4)
    cases = [Case("Gemm", a, Fixed(b), normal(*shape)) for shape in [(), (4,), (3, 1), (3, 4)]]
    cases += [Case("Gemm", a.T.copy(), b, transA=1), Case("Gemm", a, b.T.copy(), transB=1)]
    assert_agree([*cases, Case("Gemm", a, b, normal(4), alpha=0.3, beta=-2.0)])


def test_gemm_scales_without_losing_range_or_digits():
    big = np.float16([[1024]])
    assert_give(
        (Case("Gemm", big, big, alpha=2.0**-10), [[1024]]),
        (Case("Gemm", floats([2]), floats([3]), floats(np.nan), beta=0.0), [[6]]),
        (Case("Gemm", np.int64([[2**58 + 1]]), np.int64([[1]]), np.int64([1]), alpha=2.0, beta=-1.0), [[2**59 + 1]]),
        (Case("Gemm", np.int32([[3]]), np.int32([[3]]), np.int32([1]), alpha=0.5, beta=0.5), [[5]]),
    )


def test_gemm_takes_a_left_operand_of_any_rank_since_opset_29():
    a, b, v = normal(2, 5, 3), normal(5, 4), normal(5)
    assert_give((Case("Gemm", a, b, transA=1), a.mT @ b), (Case("Gemm", v, b, transA=1), v @ b), opset=29)


def test_matmul_integer_has_zero_points_for_rows_and_columns():
    a, b = integers(2, 4, 4, dtype=np.uint8), integers(4, 3, dtype=np.int8)
    rows, columns = integers(4, dtype=np.uint8), integers(3, dtype=np.int8)
    wide_a, wide_b = a.astype(np.int32), b.astype(np.int32)
    assert_give(
        (Case("MatMulInteger", a, b), wide_a @ wide_b),
        (Case("MatMulInteger", a, b, None, Fixed(np.int8(-7))), wide_a @ (wide_b + 7)),
        (Case("MatMulInteger", a[0], b, rows, columns), (wide_a[0] - rows[:, None]) @ (wide_b - columns)),
    )


def test_one_graph_serves_other_sizes():
    assert_serve_other_sizes(
        lambda n: [Case("MatMul", normal(n, 2, n), normal(n)), Case("Gemm", normal(n, 3), normal(3, 4), normal(n, 1))]
    )


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (Case("MatMul", normal(2, 3), normal(2, 3)), "cannot be multiplied"),
        (Case("MatMul", normal(), normal(2)), "matrices"),
        (Case("Gemm", normal(2, 2, 2), normal(2, 2)), "matrices"),
        (Case("Gemm", normal(1, 2), normal(2, 2), normal(3, 2)), "does not broadcast"),
    ],
)
def test_an_invalid_node_is_an_error(case, reason):
    with pytest.raises(ModelError, match=reason):
        run(case)
