import numpy as np
import pytest
from onnx.helper import make_node

from onnxcl.errors import InputError, ModelError
from tests.operators.node_cases import (
    Case,
    Fed,
    assert_agree,
    assert_one_lowering_serves,
    floats,
    noise,
    run,
    run_reference,
    run_to_lists,
)

FIVE = floats(1, 2, 3, 4, 5)
LAST, FIRST = 2**63 - 1, -(2**63)
MODES = ("constant", "edge", "reflect", "wrap")


def test_slices_clamp_their_bounds():
    bounds = [(1, 4, 1), (-2, LAST, 1), (FIRST, 99, 2), (4, 1, 1), (7, 9, 1), (1, LAST, LAST)]
    bounds += [(-1, FIRST, -1), (LAST, 0, -2), (-99, FIRST, -1), (1, 3, -1), (3, -99, -3)]
    x = noise(3, 5, 2)
    assert_agree(
        *(Case("Slice", x, [start], [end], [-2], [step]) for start, end, step in bounds),
        Case("Slice", x, np.int32([1, 2]), Fed(np.int32([3, -1]))),
        Case("Slice", x, [-1, 0], [FIRST, 2], [2, 0], [-1, 1]),
        Case("Slice", noise(0, 2), [-1], [FIRST], [0], [-1]),
    )


def test_old_opsets_take_bounds_and_pads_as_attributes():
    x = noise(3, 5)
    assert_agree(
        Case("Slice", x, starts=[1], ends=[-1], axes=[1]),
        Case("Slice", x, starts=[0, 2], ends=[2, 99]),
        Case("Pad", x, pads=[1, 0, 0, 2], value=1.5),
        Case("Pad", x, pads=[1, 0, 0, 2], mode="reflect"),
        opset=9,
    )


def test_padding_agrees_with_onnxruntime():
    x = noise(4, 5)
    assert_agree(
        *(Case("Pad", x, pads, mode=mode) for mode in MODES for pads in ([1, 2, 3, 0], [-1, 2, 2, -2])),
        Case("Pad", x, [1, -1, 0, 2], np.float32(-np.inf)),
        Case("Pad", x, [1, -1, 0, 2], Fed(np.float32(7))),
        Case("Pad", x, Fed([1, 2]), None, [-1]),
        Case("Pad", x.astype(np.int64), [1, 0, 0, 1], 2**60 + 1),
        Case("Pad", x > 0, [1, 0, 0, 1], True),
        Case("Pad", noise(0, 2), [1, 0, 1, 0], np.float32(3)),
        Case("CenterCropPad", x, [7, 2]),
        Case("CenterCropPad", x, [8], axes=[-1]),
    )


def test_padding_may_be_longer_than_the_axis():
    cases = [(x, mode) for x in (FIVE[:3], FIVE[:1]) for mode in MODES]
    results = run_to_lists(*(Case("Pad", x, [7, 8], mode=mode) for x, mode in cases))
    assert results == [np.pad(x, (7, 8), mode).tolist() for x, mode in cases]


def test_gather_counts_negative_indices_from_the_end():
    assert run_to_lists(Case("Gather", FIVE, Fed([-1, -3, 0])), Case("Gather", FIVE, -2)) == [[5, 3, 1], 4]


@pytest.mark.parametrize(
    "case",
    [
        Case("Gather", FIVE, 7),
        Case("Gather", FIVE, Fed([7])),
        Case("Gather", FIVE, Fed([0, -6])),
        Case("GatherElements", FIVE, Fed([5])),
        Case("GatherND", FIVE, Fed([[5]])),
        Case("ReverseSequence", noise(3, 2), Fed([4, 1])),
        Case("ReverseSequence", noise(3, 2), Fed([-1, 1])),
    ],
)
def test_an_index_out_of_range_is_an_input_error(case):
    with pytest.raises(InputError, match="out of range"):
        run(case)


def test_gathers_agree_with_onnxruntime():
    x = noise(2, 3, 4)
    picks = np.random.default_rng(0).integers(-2, 2, (2, 3, 2))
    assert_agree(
        *(Case("Gather", x, Fed(picks), axis=axis) for axis in (0, 1, -1)),
        Case("Gather", x, Fed(np.int32(2)), axis=1),
        Case("Gather", x, [[-1]], axis=1),
        Case("Gather", x, np.zeros((0, 2), np.int64), axis=1),
        *(Case("GatherElements", x, Fed(picks), axis=axis) for axis in (0, 1, -1)),
        Case("GatherElements", x, Fed(picks[:1, :2].astype(np.int32)), axis=2),
        Case("GatherND", x, Fed(picks)),
        Case("GatherND", x, Fed([1, 2, 3])),
        Case("GatherND", x, Fed(picks), batch_dims=1),
        Case("GatherND", x, Fed(picks[..., :1]), batch_dims=2),
        Case("ReverseSequence", x, Fed([2, 1, 2])),
        Case("ReverseSequence", x, Fed([3, 2]), batch_axis=0, time_axis=1),
    )


def test_gather_nd_takes_int32_indices_since_opset_29():
    assert_agree(Case("GatherND", noise(2, 3), Fed(np.int32([[1, -1], [0, 1]]))), opset=29, peer=run_reference)


def test_slices_and_pads_stay_symbolic():
    nodes = [
        make_node("Slice", ["x", "one", "last", "one", "two"], ["odd"]),
        make_node("Slice", ["x", "back", "first", "one", "back"], ["reversed"]),
        make_node("Gather", ["x", "back"], ["final"], axis=1),
        make_node("CenterCropPad", ["x", "two"], ["middle"], axes=[1]),
        *(make_node("Pad", ["x", "pads"], [mode], mode=mode) for mode in MODES),
    ]
    constants = {"one": [1], "two": [2], "back": [-1], "first": [FIRST], "last": [LAST], "pads": [0, 2, 0, 1]}
    assert_one_lowering_serves(nodes, [(2, 6), (3, 9), (1, 4)], constants)


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (Case("Slice", FIVE, [0], [3], [0], [0]), "step is 0"),
        (Case("Slice", FIVE, [0], [3, 4]), "differ in length"),
        (Case("Pad", FIVE, [1, 1, 1]), "need 2 pads"),
        (Case("Pad", FIVE, [1, 1], mode="mirror"), "no mode"),
        (Case("Pad", noise(0), [1, 1], mode="edge"), "no elements"),
        (Case("GatherND", FIVE, [[0, 0]]), "do not fit"),
    ],
)
def test_an_invalid_node_is_an_error_that_names_it(case, reason):
    with pytest.raises(ModelError, match=f"{case.op} node.*{reason}"):
        run(case)
