import numpy as np
import pytest
from onnx.helper import make_node

from onnxcl.errors import ModelError
from onnxcl.graph.dims import evaluate, recording, size_symbol
from onnxcl.graph.primitives import Gather, Spec
from onnxcl.importer.lower import lower
from onnxcl.importer.model import Model
from tests.operators.node_cases import (
    Case,
    assert_agree,
    assert_one_lowering_serves,
    floats,
    noise,
    pack,
    run,
    run_reference,
    run_to_lists,
)
from tests.support import assert_close, lower_whole, make_model, open_session, run_onnxruntime

IMAGE = noise(2, 2, 7, 6)
COORDINATES = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric")
ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")


def resize(x, *, roi=None, scales=None, sizes=None, coordinates="half_pixel", **attributes):
    roi, scales = (None if values is None else floats(*values) for values in (roi, scales))
    return Case("Resize", x, roi, scales, sizes, coordinate_transformation_mode=coordinates, **attributes)


def test_halfway_positions_round_as_they_are_told():
    # (i + 0.5) * 20 / 6 - 0.5 is exactly 4.5 for i = 1, and 14.5 for i = 4.
    x = np.arange(20, dtype=np.float32)
    assert run_to_lists(
        resize(x, sizes=[6], nearest_mode="round_prefer_ceil"),
        resize(x, scales=[0.3], nearest_mode="round_prefer_ceil"),
        resize(x, sizes=[6], nearest_mode="round_prefer_floor"),
    ) == [[1, 5, 8, 11, 15, 18], [1, 5, 8, 11, 15, 18], [1, 4, 8, 11, 14, 18]]


@pytest.mark.parametrize("coordinates", COORDINATES)
def test_every_mode_agrees_with_onnxruntime(coordinates):
    targets = [{"scales": [1, 1, 2, 3]}, {"scales": [1, 1, 0.5, 1.75]}, {"sizes": [2, 2, 1, 12]}]
    modes = [{"nearest_mode": rounding} for rounding in ROUNDINGS] + [{"mode": "linear"}, {"mode": "cubic"}]
    x = noise(2, 2, 8, 4)
    assert_agree(*(resize(x, coordinates=coordinates, **target, **mode) for target in targets for mode in modes))


def test_filters_and_policies_agree_with_the_reference():
    assert_agree(
        resize(IMAGE, scales=[1, 1, 1.6, 0.8], mode="cubic", cubic_coeff_a=-0.5, exclude_outside=1),
        resize(IMAGE, scales=[1, 1, 1.6, 0.8], mode="linear", coordinates="half_pixel_symmetric"),
        resize(IMAGE, sizes=[3, 3, 5, 8], mode="linear"),
        *(
            resize(IMAGE, sizes=[2, 9], axes=[2, 3], mode=mode, antialias=1, exclude_outside=exclude)
            for mode in ("linear", "cubic")
            for exclude in (0, 1)
        ),
        *(
            resize(IMAGE, sizes=[4, 9], axes=[-1, 2], mode="linear", keep_aspect_ratio_policy=policy)
            for policy in ("stretch", "not_larger", "not_smaller")
        ),
        peer=run_reference,
    )


def _crops(roi, sizes):
    crop = {"coordinates": "tf_crop_and_resize", "axes": [2, 3], "extrapolation_value": 9.0}
    return [resize(IMAGE, roi=roi, sizes=sizes, mode=mode, **crop) for mode in ("nearest", "linear", "cubic")]


def test_crops_extrapolate_outside_the_input():
    assert_agree(*_crops([0.2, -0.3, 1, 1.4], [4, 5]))


def test_an_axis_that_keeps_its_size_is_still_cropped():
    # onnxruntime copies such an axis, whatever its roi.
    assert_agree(*_crops([0.9, 0.123456, 0.1, 0.8], [7, 1]), peer=run_reference)


def test_a_scale_gives_the_size_that_float32_arithmetic_gives():
    assert [y.shape for y in run(resize(noise(10), scales=[0.7]), resize(noise(3), scales=[0.25]))] == [(7,), (0,)]


def test_interpolated_integers_round_and_saturate():
    x = np.uint8([[0, 255, 255, 0, 13]])
    assert_agree(*(resize(x, sizes=[1, 11], mode=mode) for mode in ("nearest", "linear", "cubic")), peer=run_reference)


@pytest.mark.parametrize("opset", [7, 9, 10, 11])
def test_old_opsets_agree_with_onnxruntime(opset):
    def case(scales, mode):
        if opset == 7:
            return Case("Upsample", IMAGE, scales=scales.tolist(), mode=mode)
        if opset == 11:
            return resize(IMAGE, roi=[], scales=scales, mode=mode, coordinates="tf_half_pixel_for_nn")
        return Case("Upsample" if opset == 9 else "Resize", IMAGE, scales, mode=mode)

    scales = [floats(1, 1, 2, 1.5), *[floats(1, 1, 0.75, 2)] * (opset >= 10)]
    assert_agree(*(case(values, mode) for values in scales for mode in ("nearest", "linear")), opset=opset)


def test_whole_number_nearest_upsampling_is_a_view():
    cases = [
        resize(IMAGE, scales=[1, 1, 2, 3]),
        resize(IMAGE, sizes=[2, 2, 14, 18], coordinates="asymmetric", nearest_mode="floor"),
    ]
    assert not any(isinstance(node.op, Gather) for node in lower_whole(*pack(cases, 19)).nodes)


def test_resizing_stays_symbolic_in_the_batch_and_the_image():
    nodes = [make_node("Shape", ["x"], ["shape"]), make_node("Mul", ["shape", "factors"], ["doubled"])]
    for mode in ("nearest", "linear", "cubic"):
        nodes += [
            make_node("Resize", ["x", "", "scales"], [f"scaled_{mode}"], mode=mode),
            make_node("Resize", ["x", "", "", "doubled"], [f"doubled_{mode}"], mode=mode),
            make_node("Resize", ["x", "", "", "sizes"], [f"sized_{mode}"], mode=mode, axes=[2, 3]),
        ]
    nodes.append(make_node("Resize", ["x", "", "", "sizes"], ["smooth"], mode="linear", axes=[2, 3], antialias=1))
    constants = {"scales": floats(1, 1, 2, 0.5), "factors": [1, 1, 2, 2], "sizes": [4, 16]}
    assert_one_lowering_serves(nodes, [(2, 2, 8, 9), (1, 2, 7, 12), (3, 2, 13, 6)], constants)


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (resize(IMAGE), "either scales or sizes"),
        (resize(IMAGE, scales=[1, 1, 2, 2], sizes=[2, 2, 3, 3]), "either scales or sizes"),
        (resize(IMAGE, scales=[2, 2]), "4 positive scales"),
        (resize(IMAGE, scales=[1, 1, 0, 2]), "4 positive scales"),
        (resize(IMAGE, scales=[1, 1, 2, 2], mode="area"), "no mode"),
        (resize(IMAGE, scales=[1, 1, 2, 2], coordinates="centre"), "no coordinate_transformation_mode"),
    ],
)
def test_an_invalid_node_is_an_error_that_names_it(case, reason):
    with pytest.raises(ModelError, match=f"Resize node.*{reason}"):
        run(case)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20))
def test_random_interpolations_agree_with_a_peer(seed):
    rng = np.random.default_rng(seed)

    def case(**attributes):
        x, sizes = noise(2, 2, *rng.integers(1, 20, 2)), [2, 2, *rng.integers(1, 20, 2)]
        return resize(x, sizes=sizes, mode=str(rng.choice(["linear", "cubic"])), **attributes)

    assert_agree(*(case(coordinates=coordinates) for coordinates in COORDINATES))
    # The reference is off by one element where a position is almost whole, which aligned corners rule out.
    smooth = [case(coordinates="align_corners", antialias=1, exclude_outside=n % 2) for n in range(4)]
    assert_agree(*smooth, peer=run_reference)


@pytest.mark.parametrize("scale", [1 / 300, 0.7, 0.9, 1 / 3, 1 / 41, 0.53, 1.1, 13 / 11])
def test_a_scale_that_is_inexact_in_binary_gives_the_size_that_float32_does(scale):
    model = Model(
        make_model([make_node("Resize", ["x", "", "s"], ["y"])], {"x": noise(1)}, constants={"s": floats(scale)})
    )
    plans = []
    for length in range(600, 2400):
        fitting = (size for size, guards in plans if all(guard.holds({"n": length}) for guard in guards))
        if (size := next(fitting, None)) is None:
            with recording() as guards:
                stage = lower(model, {"x": Spec((size_symbol("n", length),), np.dtype("f"))}, None)
            plans.append((size := stage.graph.outputs["y"].shape[0], guards))
        assert evaluate(size, {"n": length}) == int(np.float32(length) * np.float32(scale))
    assert len(plans) == 1 or scale not in (1 / 300, 0.7, 1.1)


@pytest.mark.parametrize(("mode", "size"), [("linear", 15), ("cubic", 15), ("linear", 7)])
def test_antialiasing_keeps_an_infinity_within_its_window(mode, size):
    feed = {"x": np.where(np.eye(20), np.inf, np.arange(20)).astype(np.float32)}
    node = make_node("Resize", ["x", "", "", "sizes"], ["y"], mode=mode, antialias=1)
    model = make_model([node], feed, constants={"sizes": [20, size]})
    (actual,), (expected,) = open_session(model).run(None, feed), run_onnxruntime(model, feed)
    finite = np.isfinite(expected)
    assert finite.any()
    assert_close([actual[finite]], [expected[finite]])
