import numpy as np
import pytest

from tests.operators.node_cases import Case, Fed, assert_agree, floats, noise, run_to_lists

PADDINGS = ("zeros", "border", "reflection")


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_grid_sampling_agrees_with_onnxruntime_inside_and_far_outside(mode):
    x, grid = noise(2, 3, 4, 5), Fed(noise(2, 3, 6, 2) / 7)
    assert_agree(
        *(
            Case("GridSample", x, grid, mode=mode, padding_mode=padding, align_corners=align)
            for padding in PADDINGS
            for align in (0, 1)
        )
    )


def test_volumes_are_sampled_too():
    x, grid = noise(2, 2, 3, 1, 4), Fed(noise(2, 2, 3, 2, 3) / 10)
    assert_agree(*(Case("GridSample", x, grid, padding_mode=padding) for padding in PADDINGS))


def test_opset_16_has_other_names_for_the_modes():
    x, grid = noise(1, 2, 4, 5), Fed(noise(1, 3, 3, 2) / 10)
    assert_agree(*(Case("GridSample", x, grid, mode=mode) for mode in ("bilinear", "bicubic")), opset=16)


def test_a_wild_grid_reads_the_padding():
    x, grid = floats([[[1, 2]]]), Fed(floats([[[1e30, 0], [-np.inf, 0]]]))
    results = run_to_lists(*(Case("GridSample", x, grid, padding_mode=padding) for padding in PADDINGS[:2]))
    assert results == [[[[[0, 0]]]], [[[[2, 1]]]]]


def test_affine_grids_agree_with_onnxruntime():
    shapes = [(noise(2, 2, 3), [2, 3, 4, 5]), (noise(2, 3, 4), [2, 1, 3, 2, 4])]
    assert_agree(*(Case("AffineGrid", theta, size, align_corners=align) for theta, size in shapes for align in (0, 1)))
