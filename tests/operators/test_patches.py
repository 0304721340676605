import numpy as np
import pytest

from tests.operators.packing import (
    Case,
    Fixed,
    assert_agree,
    assert_agree_with_both,
    assert_give,
    normal,
    pack,
    run_reference,
)
from tests.support import run_onnxruntime

SEEDS = pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 4))])


def geometry(seed, rank):
    """An image's shape, a kernel's, the number of windows along each axis, and the attributes."""
    random = np.random.default_rng([seed, rank])
    image, kernel, pads = random.integers(5, 8, rank), random.integers(1, 4, rank), random.integers(0, 3, (2, rank))
    strides, dilations = random.integers(1, 3, (2, rank))
    counts = (image + pads.sum(0) - (kernel - 1) * dilations - 1) // strides + 1
    return (
        image,
        kernel,
        counts,
        {"strides": strides.tolist(), "dilations": dilations.tolist(), "pads": pads.ravel().tolist()},
    )


@SEEDS
def test_overlapping_blocks_add_up(seed):
    cases = []
    for rank in (1, 2, 3):
        image, block, counts, attributes = geometry(seed, rank)
        cases.append(
            Case("Col2Im", normal(2, 2 * block.prod(), counts.prod()), Fixed(image), Fixed(block), **attributes)
        )
    assert_agree(cases, oracle=run_reference)
    # Unless the image has two axes, onnxruntime can misplace dilated taps.
    assert_agree(cases[1:2])


@SEEDS
def test_deformed_taps_are_interpolated(seed):
    image, kernel, counts, attributes = geometry(seed, 2)
    groups, shifts = 1 + seed % 2, 2 - seed // 2
    offset, mask = 2 * normal(2, shifts * kernel.prod() * 2, *counts), normal(2, shifts * kernel.prod(), *counts)
    inputs = normal(2, 4, *image), normal(6, 4 // groups, *kernel), offset, normal(6), mask
    assert_agree([Case("DeformConv", *inputs, group=groups, offset_group=shifts, **attributes)], 22)


@pytest.mark.slow
@pytest.mark.parametrize("rank", [1, 3])
def test_without_offsets_a_deformable_convolution_is_an_ordinary_one(rank):
    image, kernel, counts, attributes = geometry(0, rank)
    inputs = normal(1, 2, *image), normal(3, 2, *kernel)
    case = Case("DeformConv", *inputs, 0 * normal(1, kernel.prod() * rank, *counts), **attributes)
    assert_give((case, run_onnxruntime(*pack([Case("Conv", *inputs, **attributes)], 21))[0]))


@pytest.mark.slow
def test_unpooling_puts_values_back_at_their_indices():
    x, indices = normal(2, 2, 2, 3), np.random.default_rng(0).permutation(60)[:24].reshape(2, 2, 2, 3)
    window = {"kernel_shape": [2, 3], "strides": [2, 2]}
    cases = [
        Case("MaxUnpool", x, indices, pads=[0, 1, 0, 1], **window),
        Case("MaxUnpool", x, indices, np.array([2, 2, 5, 8]), **window),
    ]
    assert_agree_with_both(cases)
