import numpy as np
import pytest
from onnx.helper import make_node

import onnxcl
from tests.operators.packing import (
    Case,
    assert_agree,
    assert_agree_with_both,
    assert_give,
    assert_serve_other_sizes,
    floats,
    normal,
    run,
    run_reference,
)
from tests.support import assert_close, make_model, run_onnxcl, run_onnxruntime

REDUCTIONS = ["add", "mul", "max", "min"]


def drawn_cases(seed, reductions, dtype=np.float32):
    random = np.random.default_rng(seed)
    cases = []
    for reduction in reductions:
        shape = random.integers(1, 6, random.integers(1, 4))
        x, axis = (3 * normal(*shape, seed=seed)).astype(dtype), int(random.integers(-len(shape), len(shape)))
        picked = random.integers(1, shape + 1)
        picked[axis] = 7
        indices = random.integers(-shape[axis], shape[axis], picked)
        updates = (2 * normal(*picked)).astype(dtype)
        cases.append(Case("ScatterElements", x, indices, updates, axis=axis, reduction=reduction))
        depth = random.integers(1, len(shape) + 1)
        tuples = random.integers(-shape[:depth], shape[:depth], (2, 3, depth))
        cases.append(
            Case("ScatterND", x, tuples, (2 * normal(2, 3, *shape[depth:])).astype(dtype), reduction=reduction)
        )
    return cases


def test_rows_that_meet_are_added():
    assert_agree_with_both(drawn_cases(0, ["add"]), 18)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_repeated_indices_are_all_folded_in(seed):
    assert_agree_with_both(drawn_cases(seed, REDUCTIONS), 18)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.int8, np.int64])
def test_means_count_the_original_once(dtype):
    assert_agree(drawn_cases(0, ["mean"] * 2, dtype), 29, run_reference)


@pytest.mark.slow
def test_integer_means_round_down_and_do_not_overflow():
    x = np.array([2**63 - 1, -3])
    assert_give(
        (Case("ScatterElements", x, np.array([0, 1]), x - [2, -1], reduction="mean"), [2**63 - 2, -3]), opset=29
    )


@pytest.mark.slow
def test_unusual_scatters_follow_the_specification():
    x, flags = floats(1, 2), np.array([True, False])
    assert_give(
        (Case("ScatterND", x, np.zeros((2, 0), np.int64), np.stack([x, x]), reduction="add"), [3, 6]),
        (Case("ScatterND", x, np.zeros((0, 1), np.int64), floats()), [1, 2]),
        (Case("ScatterElements", flags, np.array([0, 1]), flags[[0, 0]], reduction="add"), [True, True]),
    )


def cache_cases(n):
    cache = normal(2, 3, n, 2)
    return [
        Case("TensorScatter", cache, normal(2, 3, 4, 2)),
        Case("TensorScatter", cache, normal(2, 3, 4, 2), np.array([7, 0])),
        Case("TensorScatter", cache, normal(2, 3, 4, 2), np.array([9, 100]), mode="circular"),
        Case("TensorScatter", cache, normal(2, 2, n, 2), np.array([-1, 1]), mode="circular", axis=1),
    ]


def test_a_cache_is_written_from_each_samples_own_position():
    assert_agree(cache_cases(11), 24, run_reference)
    assert_serve_other_sizes(cache_cases, 24, run_reference)


@pytest.mark.parametrize(
    "case",
    [
        Case("ScatterElements", normal(2, 3), np.array([[3]]), normal(1, 1), axis=1),
        Case("ScatterND", normal(2, 3), np.array([[0, -4]]), normal(1)),
        Case("TensorScatter", normal(1, 4, 2), normal(1, 2, 2), np.array([3])),
    ],
    ids=repr,
)
def test_writing_out_of_range_is_reported(case):
    with pytest.raises(onnxcl.InputError, match=case.operator):
        run(case, opset=24)


@pytest.mark.parametrize("count", [40, 5000])
@pytest.mark.parametrize("step", [1, -1])
def test_the_greatest_of_scattered_positions_is_found_in_either_order(count, step):
    feed = {"x": np.full(30, 7), "i": np.random.default_rng(0).integers(-20, 25, count)}
    nodes = [
        make_node("Range", ["first", "end", "step"], ["u"]),
        make_node("ScatterElements", ["x", "i", "u"], ["y"], reduction="max"),
    ]
    ends = {"first": 0, "end": count} if step > 0 else {"first": count, "end": 0}
    model = make_model(nodes, feed, constants=ends | {"step": step})
    assert_close(run_onnxcl(model, feed), run_onnxruntime(model, feed))
