import numpy as np
import onnx
import pytest
from onnx.numpy_helper import from_array

from onnxcl.errors import ModelError
from tests.operators.node_cases import Case, Fed, assert_agree, floats, noise, run, run_to_lists


def test_constants_come_in_every_spelling():
    assert_agree(
        Case("Constant", value=from_array(noise(2, 3, dtype="int8"))),
        Case("Constant", value_float=1.5),
        Case("Constant", value_floats=[1.5, -2.0]),
        Case("Constant", value_int=0),
        Case("Constant", value_ints=[2**40, -1]),
        Case("ConstantOfShape", [2, 3]),
        Case("ConstantOfShape", [0, 3]),
        Case("ConstantOfShape", np.zeros(0, np.int64), value=from_array(np.array([True]))),
        Case("ConstantOfShape", [70, 70], value=from_array(np.int32([7]))),
    )


def test_a_sparse_constant_is_filled_in_from_either_kind_of_index():
    sparse = [
        onnx.helper.make_sparse_tensor(from_array(floats(5, 6), "v"), from_array(np.array(indices)), [2, 2])
        for indices in ([1, 2], [[0, 1], [1, 0]])
    ]
    assert run_to_lists(*(Case("Constant", sparse_value=value) for value in sparse)) == [[[0, 5], [6, 0]]] * 2


def test_ranges_agree_with_onnxruntime():
    whole = [(3, 9, 3), (10, 4, -2), (0, 7, 3), (5, 5, 1), (5, 1, 1), (-3, -10, -4)]
    assert_agree(
        *(Case("Range", *np.array(ends, dtype)) for ends in whole for dtype in ("int16", "int64", "float32")),
        *(Case("Range", *floats(*ends)) for ends in [(0, 0.3, 0.1), (0.5, 3, 1), (1, -1, -0.3)]),
    )


def test_a_half_precision_range_counts_past_where_adding_one_stalls():
    (y,) = run(Case("Range", *np.float16([2040, 2056, 1])), opset=27)
    np.testing.assert_array_equal(y, np.arange(2040, 2056).astype(np.float16), strict=True)


def test_diagonals_and_triangles_agree_with_onnxruntime():
    x = noise(2, 3, 5)
    assert_agree(
        *(Case("EyeLike", x[0], k=k) for k in (0, 2, -1, 9)),
        Case("EyeLike", x[0], dtype=onnx.TensorProto.INT64),
        Case("Trilu", x),
        *(Case("Trilu", x, Fed(k), upper=upper) for k in (-1, 2, 9) for upper in (0, 1)),
    )


def test_a_triangle_clears_infinities_too():
    assert run_to_lists(Case("Trilu", floats([1, 2], [np.inf, 4]))) == [[[1, 2], [0, 4]]]


def test_one_hot_agrees_with_onnxruntime():
    indices = np.array([[0, -1, 3], [4, -5, -4]])
    assert_agree(
        *(Case("OneHot", indices, 4, Fed(floats(-1, 2)), axis=axis) for axis in (-1, 0, 1)),
        Case("OneHot", floats(1.9, 0), Fed(np.float32(3.5)), floats(0, 1)),
    )


def test_one_hot_counts_from_the_end_only_since_opset_11():
    # Opset 9 says that an index outside [0, depth) is off everywhere.
    case = Case("OneHot", [-1, 1], 2, [0, 1])
    assert run_to_lists(case, opset=9) == [[[0, 0], [0, 1]]]
    assert run_to_lists(case, opset=11) == [[[0, 1], [0, 1]]]


def test_a_range_that_never_moves_is_an_error():
    with pytest.raises(ModelError, match="step is 0"):
        run(Case("Range", 0, 5, 0))
