from math import inf, log, nan

import numpy as np
import onnx
import pytest

from onnxcl import InferenceSession
from onnxcl.errors import ModelError
from tests.operators.packing import (
    Case,
    Fixed,
    assert_agree,
    assert_give,
    assert_serve_other_sizes,
    floats,
    normal,
    run,
    run_reference,
)

FOLDS = [
    f"Reduce{name}" for name in ["Sum", "Prod", "Max", "Min", "Mean", "L1", "L2", "SumSquare", "LogSum", "LogSumExp"]
]


def test_axes_are_an_attribute_in_old_opsets():
    x = abs(normal(3, 4, 5))
    forms = [{}, {"axes": [-1, 0], "keepdims": 0}]
    assert_agree([Case(name, x, **form) for name in FOLDS for form in forms], opset=11)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_axes_are_an_input_in_new_opsets(dtype):
    x = abs(normal(3, 4, 5, dtype=dtype))
    assert_agree([Case(name, x, Fixed([1]), keepdims=0) for name in FOLDS] + [Case("ReduceSum", x, np.int64([2, 0]))])


def test_no_axes_mean_all_axes_unless_the_node_says_none():
    x, none = floats(-2, 3), Fixed(np.int64([]))
    assert_give(
        (Case("ReduceSum", x, none), [1]),
        (Case("ReduceSum", x, none, noop_with_empty_axes=1), [-2, 3]),
        (Case("ReduceSumSquare", x, noop_with_empty_axes=1), [4, 9]),
        (Case("ReduceL2", x, noop_with_empty_axes=1), [2, 3]),
        (Case("ReduceL1", np.array(-2, np.float32)), np.float32(2)),
    )


def test_an_empty_axis_gives_the_identity():
    x, axes = normal(2, 0), Fixed([1])
    identities = {"Sum": 0, "Prod": 1, "Max": -inf, "Min": inf, "L2": 0, "LogSum": -inf, "LogSumExp": -inf}
    assert_give(
        *((Case(f"Reduce{name}", x, axes), [[y], [y]]) for name, y in identities.items()),
        (Case("ReduceMax", x.astype(np.int8), axes), [[-128], [-128]]),
        (Case("ReduceMin", x.astype(bool), axes), [[True], [True]]),
    )


def test_integers_and_bools_reduce_exactly():
    assert_give(
        (Case("ReduceSum", np.int64([2**60, 1])), [2**60 + 1]),
        (Case("ReduceMean", np.int32([2**31 - 1, 2**31 - 3])), [2**31 - 2]),
        (Case("ReduceMean", np.int32([-3, -4])), [-3]),
        (Case("ReduceL2", np.int32([300000, -400000])), [500000]),
        (Case("ReduceMax", np.uint64([2**63 + 1, 5])), [2**63 + 1]),
        (Case("ReduceMax", np.bool_([0, 1])), [True]),
        (Case("ReduceMin", np.bool_([0, 1])), [False]),
    )


def test_halves_accumulate_in_float32():
    x = np.full(4096, 300, np.float16)
    assert_give((Case("ReduceMean", x), [300]), (Case("ReduceL2", x), [19200]), (Case("ReduceSum", x / x), [4096]))


def test_log_sum_exp_survives_large_and_infinite_values():
    x = floats([1000, 1000], [-1000, -1000], [-inf, -inf], [inf, 0], [nan, 0])
    assert_give((Case("ReduceLogSumExp", x, Fixed([1]), keepdims=0), [1000 + log(2), log(2) - 1000, -inf, inf, nan]))


@pytest.mark.parametrize("dtype", [np.float32, np.int8])
def test_ties_go_to_the_first_or_the_last_position(dtype):
    x = normal(3, 1, 17).round().astype(dtype)
    cases = [
        Case(name, x, axis=axis, keepdims=axis % 2, select_last_index=last)
        for name in ("ArgMax", "ArgMin")
        for axis in (0, 1, -1)
        for last in (0, 1)
    ]
    assert_agree(cases, oracle=run_reference)


def test_nan_is_the_extreme_as_in_numpy():
    x = floats(1, nan, 3, nan)
    assert_give(
        (Case("ReduceMax", x), [nan]),
        (Case("ArgMax", x), np.int64([1])),
        (Case("ArgMin", x, select_last_index=1), np.int64([3])),
        (Case("ArgMax", floats(-inf, -inf)), np.int64([0])),
    )


def test_one_graph_serves_other_sizes():
    assert_serve_other_sizes(lambda n: [Case(name, abs(normal(n, 3))) for name in [*FOLDS, "ArgMax", "ArgMin"]])


@pytest.mark.parametrize(
    ("case", "reason"),
    [(Case("ReduceSum", normal(2), Fixed([1])), "out of range"), (Case("ArgMax", normal(0)), "empty")],
)
def test_an_invalid_node_is_an_error(case, reason):
    with pytest.raises(ModelError, match=reason):
        run(case)


@pytest.mark.parametrize(("name", "compare", "sign"), [("ArgMax", "Greater", 1), ("ArgMin", "Less", -1)])
def test_values_replaced_by_a_bound_tie_with_it(name, compare, sign):
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 18]>
        bounded (float[4, 3] x) => (int64[4] place) <float bound = {{{sign}}}> {{
            beyond = {compare}(x, bound)
            kept = Where(beyond, x, bound)
            place = {name}<axis = 1, keepdims = 0>(kept)
        }}
    """)
    x = floats([nan, 2, 3], [0, 1, nan], [nan, nan, nan], [0, 2, 2]) * sign
    (place,) = InferenceSession(model, fallback="error").run(None, {"x": x})
    assert place.tolist() == [2, 0, 0, 1]
