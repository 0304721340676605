import numpy as np
import pytest

from onnxcl.errors import InputError
from tests.operators.packing import (
    Case,
    assert_agree,
    assert_give,
    assert_serve_other_sizes,
    floats,
    normal,
    run,
    run_reference,
)

LOSSES = {"NegativeLogLikelihoodLoss": 1, "SoftmaxCrossEntropyLoss": 2}


def losses(batch, *space, reduction="mean"):
    x, weights = normal(batch, 5, *space), abs(normal(5))
    labels = np.random.default_rng(0).integers(5, size=(batch, *space))
    holed = np.where(labels == 4, -100, labels)
    forms = [((labels,), {}), ((holed,), {"ignore_index": -100}), ((labels, weights), {"ignore_index": 1})]
    return [
        Case(name, x, *inputs, outputs=outputs, reduction=reduction, **form)
        for name, outputs in LOSSES.items()
        for inputs, form in forms
    ]


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_losses_agree_with_the_reference(reduction):
    assert_agree([*losses(9, reduction=reduction), *losses(2, 3, 4, reduction=reduction)], oracle=run_reference)


def test_one_graph_serves_other_sizes():
    assert_serve_other_sizes(lambda n: losses(n, n), oracle=run_reference)


def test_an_ignored_sample_adds_nothing_even_if_it_is_infinite():
    x = floats([-np.inf, -np.inf], [-2, -3])
    assert_give((Case("NegativeLogLikelihoodLoss", x, np.int32([0, 1]), ignore_index=0), np.float32(3)))


@pytest.mark.parametrize("label", [-1, 3])
def test_a_label_that_is_no_class_is_reported(label):
    with pytest.raises(InputError, match="out of range"):
        run(Case("SoftmaxCrossEntropyLoss", normal(2, 3), np.int64([0, label])))
