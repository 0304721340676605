import numpy as np
import pytest
from onnx.helper import make_node

from onnxcl.errors import ModelError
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
from tests.support import assert_close, make_model, run_onnxcl, run_onnxruntime

IMAGE = noise(2, 4, 7, 6)
AUTO_PADS = ("VALID", "SAME_UPPER", "SAME_LOWER")


def test_convolutions_agree_with_onnxruntime():
    w = noise(6, 4, 3, 2)
    assert_agree(
        Case("Conv", IMAGE, w),
        Case("Conv", IMAGE, Fed(w), Fed(noise(6)), pads=[1, 0, 2, 3], strides=[2, 1], dilations=[1, 2]),
        *(Case("Conv", IMAGE, w, auto_pad=mode, strides=[2, 1]) for mode in AUTO_PADS),
        Case("Conv", IMAGE, noise(3, 4, 1, 1), auto_pad="SAME_UPPER", strides=[3, 3]),
        Case("Conv", IMAGE, noise(6, 2, 3, 3), noise(6), group=2),
        Case("Conv", IMAGE, noise(8, 1, 3, 3), group=4, pads=[1, 1, 1, 1]),
        Case("Conv", noise(2, 3, 9), noise(5, 3, 4), pads=[3, 0], kernel_shape=[4]),
        Case("Conv", noise(1, 2, 4, 5, 3), noise(3, 2, 2, 3, 2), pads=[1, 0, 1, 0, 1, 1]),
        Case("Conv", noise(1, 2, 3, 3, 4, 3), noise(2, 2, 2, 2, 2, 2)),
        Case("Conv", noise(0, 4, 7, 6), w),
    )


def test_depthwise_convolutions_agree_whether_or_not_the_channels_fill_vectors():
    assert_agree(
        *(Case("Conv", noise(1, n, 7, 6), noise(n, 1, 3, 3), noise(n), group=n, pads=[1] * 4) for n in (7, 32))
    )


def test_narrow_groups_agree_and_keep_their_infinities_to_themselves():
    def case(width, features, **attributes):
        x = noise(2, 3 * width, 9, 7)
        x[0, 0, 4, 3] = np.inf
        return Case("Conv", x, noise(3 * features, width, 3, 3), noise(3 * features), group=3, **attributes)

    assert_agree(
        case(4, 4, pads=[1] * 4),
        case(8, 12, pads=[0, 1, 1, 2], strides=[2, 1]),
        case(16, 40, pads=[2] * 4, dilations=[2, 2]),
    )


def test_same_padding_allows_for_dilation():
    # onnxruntime refuses these.
    cases = [Case("Conv", IMAGE, noise(3, 4, 3, 2), auto_pad=mode, dilations=[2, 3]) for mode in AUTO_PADS[1:]]
    assert_agree(*cases, peer=run_reference)


def test_transposed_convolutions_agree_with_onnxruntime():
    w = noise(4, 3, 3, 4)
    assert_agree(
        Case("ConvTranspose", IMAGE, w, noise(3)),
        Case("ConvTranspose", IMAGE, Fed(w), strides=[2, 3], pads=[1, 0, 4, 2], output_padding=[1, 2]),
        Case("ConvTranspose", IMAGE, w, noise(6), group=2, dilations=[2, 1], strides=[1, 2]),
        *(Case("ConvTranspose", IMAGE, w, auto_pad=mode, strides=[2, 2]) for mode in AUTO_PADS),
        *(Case("ConvTranspose", IMAGE, w, strides=[2, 2], output_shape=shape) for shape in ([14, 11], [16, 15])),
        Case("ConvTranspose", IMAGE, w, strides=[2, 2], output_shape=[14, 11], auto_pad="SAME_UPPER"),
        Case("ConvTranspose", noise(2, 3, 5), noise(3, 1, 2), group=3, strides=[3]),
        Case("ConvTranspose", noise(1, 2, 3, 2, 3), noise(2, 2, 2, 3, 2), strides=[2, 1, 2]),
    )


def test_a_same_transposed_convolution_multiplies_the_size_even_with_a_short_kernel():
    # The specification fixes the size at input * stride. onnxruntime stops at the last tap.
    case = Case("ConvTranspose", floats([[1, 2]]), floats([[3]]), strides=[2], auto_pad="SAME_UPPER")
    assert run_to_lists(case) == [[[[3, 0, 6, 0]]]]


def test_integer_convolutions_pad_with_the_zero_point():
    rng = np.random.default_rng(0)
    x, w = rng.integers(0, 256, (2, 4, 5, 5), np.uint8), rng.integers(0, 256, (2, 4, 3, 3), np.uint8)
    assert_agree(
        Case("ConvInteger", x, w),
        Case("ConvInteger", x, w[:, :2], Fed(np.uint8(130)), np.uint8(7), pads=[1, 2, 0, 1], group=2),
    )


def test_integer_weights_may_have_a_zero_point_for_each_feature():
    case = Case("ConvInteger", np.int8([[[-128, 127]]]), np.int8([[[1]], [[5]]]), None, np.int8([-1, 2]))
    assert run_to_lists(case) == [[[[-256, 254], [-384, 381]]]]


def test_convolutions_stay_symbolic_in_the_batch_and_the_image():
    nodes = [
        make_node("Conv", ["x", "w"], ["padded"], pads=[1, 1, 1, 1], strides=[2, 1]),
        *(make_node("Conv", ["x", "w"], [mode], auto_pad=mode, strides=[2, 3]) for mode in AUTO_PADS),
        make_node("ConvTranspose", ["x", "w"], ["doubled"], auto_pad="SAME_UPPER", strides=[2, 2]),
    ]
    assert_one_lowering_serves(nodes, [(2, 2, 8, 9), (1, 2, 5, 7), (3, 2, 11, 5)], {"w": noise(2, 2, 3, 3)})


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (Case("Conv", IMAGE, noise(2, 3, 3, 3)), "4 channels"),
        (Case("Conv", IMAGE, noise(2, 4, 3)), "does not fit"),
        (Case("Conv", IMAGE, noise(2, 4, 9, 9)), "does not fit"),
        (Case("Conv", IMAGE, noise(2, 4, 3, 3), noise(1)), "bias"),
        (Case("Conv", IMAGE, noise(2, 4, 3, 3), kernel_shape=[2, 2]), "kernel_shape"),
        (Case("Conv", IMAGE, noise(2, 4, 3, 3), strides=[0, 1]), "strides"),
        (Case("ConvTranspose", IMAGE, noise(2, 4, 3, 3)), "do not fit"),
    ],
)
def test_an_invalid_node_is_an_error_that_names_it(case, reason):
    with pytest.raises(ModelError, match=f"{case.op} node.*{reason}"):
        run(case)


def _random_case(rng):
    rank, groups, channels, features = (int(n) for n in rng.integers(1, 4, 4))
    kernel, strides, dilations = rng.integers(1, 4, (3, rank)).tolist()
    x = noise(2, groups * channels, *rng.integers(7, 10, rank))
    shared = {
        "group": groups,
        "strides": strides,
        "dilations": dilations,
        "pads": rng.integers(0, 4, 2 * rank).tolist(),
    }
    if rng.integers(2):
        return Case("Conv", x, noise(groups * features, channels, *kernel), noise(groups * features), **shared)
    extra = rng.integers(0, strides).tolist()
    return Case("ConvTranspose", x, noise(groups * channels, features, *kernel), output_padding=extra, **shared)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20))
def test_random_convolutions_agree_with_onnxruntime(seed):
    rng = np.random.default_rng(seed)
    assert_agree(*(_random_case(rng) for _ in range(10)))


@pytest.mark.parametrize(
    ("kernel", "strides", "pads"), [((3, 3), (2, 2), (1, 0, 0, 1)), ((5, 2), (3, 1), (4, 0, 3, 0))]
)
def test_an_infinity_reaches_only_the_places_that_a_transposed_convolution_spreads_it_to(kernel, strides, pads):
    rng = np.random.default_rng(0)
    feed, w = {"x": rng.standard_normal((1, 4, 6, 5), np.float32)}, rng.standard_normal((4, 5, *kernel), np.float32)
    feed["x"][0, 1, 2, 3] = np.inf
    node = make_node("ConvTranspose", ["x", "w"], ["y"], strides=strides, pads=pads)
    model = make_model([node], feed, constants={"w": w})
    assert_close(run_onnxcl(model, feed), run_onnxruntime(model, feed))
