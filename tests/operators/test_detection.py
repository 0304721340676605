import numpy as np
import pytest

import onnxcl
from tests.operators.packing import Case, Fixed, assert_agree, assert_agree_with_both, normal, pack, run
from tests.support import assert_close, open_session, run_onnxruntime

slow = pytest.mark.slow


def suppression(count, limit, overlap, least=None, **attributes):
    scores = normal(2, 3, count).round(1)  # with ties
    thresholds = [None if value is None else np.float32([value]) for value in (overlap, least)]
    return Case("NonMaxSuppression", abs(normal(2, count, 4)), scores, np.array([limit]), *thresholds, **attributes)


def regions(count):
    """Some reach beyond the image, and the first has no area."""
    random = np.random.default_rng(count)
    starts = random.uniform(-4, 12, (count, 2))
    sizes = random.uniform(0, 15, (count, 2)) * np.sign(np.arange(count))[:, None]
    return np.float32(np.hstack([starts, starts + sizes])), random.integers(0, 2, count)


@pytest.mark.parametrize(
    "case",
    [
        suppression(40, 3, 0.4, center_point_box=1),
        suppression(40, 2**63 - 1, 0.2, 0.0),
        pytest.param(suppression(9, 9, None), marks=slow),
        pytest.param(suppression(9, 9, 0.5, 100), marks=slow),
        suppression(9, 0, 0.5),
    ],
)
def test_the_best_boxes_of_each_image_and_class_survive(case):
    assert_agree_with_both([case])


@slow
def test_a_session_follows_the_number_of_boxes():
    session = open_session(pack([suppression(5, 10, 0.3, 0.5)], 21)[0])
    for count in (50, 60, 70, 1):
        model, feed = pack([suppression(count, 10, 0.3, 0.5)], 21)
        assert_close(session.run(None, feed), run_onnxruntime(model, feed))


@pytest.mark.parametrize("ratio", [pytest.param(0, marks=slow), 2])
def test_regions_are_sampled_between_pixels(ratio):
    inputs = normal(2, 3, 9, 12), *regions(6)
    shared = {"output_height": 2, "output_width": 3, "sampling_ratio": ratio}
    cases = [
        Case("RoiAlign", *inputs, spatial_scale=0.75, **shared),
        Case("RoiAlign", *inputs, mode="max", coordinate_transformation_mode="output_half_pixel", **shared),
    ]
    assert_agree_with_both(cases)


@slow
def test_regions_are_not_shifted_before_opset_16():
    assert_agree([Case("RoiAlign", normal(2, 3, 9, 12), *regions(4), output_height=2)], 10)


@pytest.mark.slow
def test_regions_are_pooled_over_whole_pixels():
    boxes, images = regions(12)
    rois = np.float32(np.hstack([images[:, None], boxes]))
    assert_agree([Case("MaxRoiPool", normal(2, 3, 9, 12), rois, pooled_shape=[2, 3], spatial_scale=0.8)])


def test_no_regions_give_an_empty_result():
    assert run(Case("RoiAlign", normal(2, 3, 9, 12), *regions(0)))[0].shape == (0, 3, 1, 1)


def test_a_region_of_a_missing_image_is_reported():
    with pytest.raises(onnxcl.InputError, match="RoiAlign"):
        run(Case("RoiAlign", normal(2, 1, 4, 4), Fixed(regions(1)[0]), np.array([-1]), sampling_ratio=1))
