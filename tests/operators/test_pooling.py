import numpy as np
import pytest
from onnx.helper import make_node

from tests.operators.node_cases import Case, assert_agree, assert_one_lowering_serves, floats, noise, run, run_to_lists
from tests.support import make_model, run_onnxcl

FIVE = floats([[1, 2, 3, 4, 5]])
GEOMETRIES = [
    {"kernel_shape": [2, 3]},
    {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 0, 2, 1]},
    {"kernel_shape": [3, 2], "strides": [3, 2], "pads": [1, 1, 0, 1], "ceil_mode": 1},
    {"kernel_shape": [2, 3], "strides": [2, 2], "dilations": [3, 2], "pads": [1, 2, 1, 1], "ceil_mode": 1},
    {"kernel_shape": [2, 3], "strides": [1, 2], "auto_pad": "SAME_UPPER"},
    {"kernel_shape": [2, 3], "strides": [1, 2], "auto_pad": "SAME_LOWER"},
]
KINDS = [
    ("MaxPool", {}),
    ("MaxPool", {"outputs": 2}),
    ("MaxPool", {"outputs": 2, "storage_order": 1}),
    ("AveragePool", {}),
    ("AveragePool", {"count_include_pad": 1}),
    ("LpPool", {}),
    ("LpPool", {"p": 3}),
]


@pytest.mark.parametrize(("op", "attributes"), KINDS)
def test_pools_agree_with_onnxruntime(op, attributes):
    # Whole numbers in a narrow range make ties, where the first index must win.
    x = (noise(2, 3, 7, 8) / 5).round()
    assert_agree(
        *(Case(op, x, **geometry, **attributes) for geometry in GEOMETRIES),
        Case(op, noise(2, 2, 9), kernel_shape=[4], strides=[2], pads=[1, 2], **attributes),
        Case(op, noise(1, 2, 4, 5, 3), kernel_shape=[2, 3, 2], pads=[1, 0, 1, 0, 1, 1], **attributes),
    )


def test_global_pools_agree_with_onnxruntime():
    inputs = noise(2, 3, 5), noise(2, 3, 4, 5), noise(1, 2, 3, 1, 4)
    assert_agree(
        *(Case(op, x) for op in ("GlobalMaxPool", "GlobalAveragePool", "GlobalLpPool") for x in inputs),
        Case("GlobalLpPool", inputs[1], p=1),
    )


def test_what_ceil_mode_adds_is_not_padding_to_be_counted():
    case = Case("AveragePool", FIVE, kernel_shape=[2], strides=[2], ceil_mode=1, count_include_pad=1)
    assert run_to_lists(case) == [[[[1.5, 3.5, 5]]]]


def test_no_window_starts_in_the_padding():
    assert run_to_lists(Case("MaxPool", FIVE, kernel_shape=[2], strides=[2], pads=[1, 1], ceil_mode=1)) == [
        [[[1, 3, 5]]]
    ]


def test_zero_padding_before_a_max_pool_takes_part_in_it():
    nodes = [make_node("Pad", ["x", "pads"], ["p"]), make_node("MaxPool", ["p"], ["y"], kernel_shape=[3], strides=[3])]
    feed = {"x": -FIVE[..., :4]}
    (y,) = run_onnxcl(make_model(nodes, feed, constants={"pads": [0, 0, 1, 0, 0, 1]}), feed)
    assert y.tolist() == [[[0, 0]]]


def test_auto_pad_follows_the_formulas_of_the_specification():
    # onnxruntime leaves dilation out of SAME, and lets ceil_mode add a window to VALID.
    assert run_to_lists(
        Case("MaxPool", FIVE, kernel_shape=[2], dilations=[2], auto_pad="SAME_UPPER"),
        Case("MaxPool", FIVE, kernel_shape=[2], strides=[2], auto_pad="VALID", ceil_mode=1),
    ) == [[[[2, 3, 4, 5, 4]]], [[[2, 4]]]]


def test_padding_never_wins_a_max_pool():
    lowest = floats([[-np.inf, -np.inf]]), np.int8([[[-128, -128]]])
    results = run_to_lists(*(Case("MaxPool", x, kernel_shape=[2], pads=[1, 1], outputs=2) for x in lowest))
    assert results == [[[[-np.inf] * 3]], [[[0, 0, 1]]], [[[-128] * 3]], [[[0, 0, 1]]]]


def test_a_max_pool_keeps_nan_and_points_at_it():
    y, index = run(Case("MaxPool", floats([[1, np.nan, 3, 2]]), kernel_shape=[2], strides=[2], outputs=2))
    np.testing.assert_array_equal(y, [[[np.nan, 3]]])
    assert index.tolist() == [[[1, 2]]]


def test_half_precision_averages_do_not_overflow():
    x = np.full((1, 1, 4), 60000, np.float16)
    assert run_to_lists(Case("AveragePool", x, kernel_shape=[4]), Case("GlobalAveragePool", x)) == [[[[60000]]]] * 2


def test_a_chain_of_ceil_mode_pools_stays_symbolic():
    halving = {"kernel_shape": [2, 2], "strides": [2, 2], "ceil_mode": 1}
    nodes = [make_node("MaxPool", [f"p{n - 1}" if n else "x"], [f"p{n}"], **halving) for n in range(6)]
    assert_one_lowering_serves(nodes, [(1, 2, 133, 150), (1, 2, 128, 199), (1, 2, 97, 65)])


def test_pools_stay_symbolic_in_the_batch_and_the_image():
    nodes = [make_node("GlobalAveragePool", ["x"], ["mean"])]
    for n, geometry in enumerate(GEOMETRIES):
        nodes += [
            make_node("MaxPool", ["x"], [f"max{n}", f"index{n}"], storage_order=n % 2, **geometry),
            *(make_node("AveragePool", ["x"], [f"mean{n}{c}"], count_include_pad=c, **geometry) for c in (0, 1)),
        ]
    assert_one_lowering_serves(nodes, [(2, 2, 8, 9), (1, 2, 7, 12), (3, 2, 12, 7)])


def _random_case(rng):
    rank = int(rng.integers(1, 4))
    kernel, strides, dilations = rng.integers(1, 4, (3, rank)).tolist()
    op, attributes = KINDS[rng.integers(len(KINDS))]
    geometry = {"kernel_shape": kernel, "strides": strides, "dilations": dilations, "ceil_mode": int(rng.integers(2))}
    x = noise(2, 2, *rng.integers(7, 11, rank))
    return Case(op, x, pads=rng.integers(0, kernel * 2).tolist(), **geometry, **attributes)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(30))
def test_random_pools_agree_with_onnxruntime(seed):
    rng = np.random.default_rng(seed)
    assert_agree(*(_random_case(rng) for _ in range(10)))
