import math

import numpy as np

from tests.operators.microsoft.contrib_cases import (
    assert_agree,
    assert_agree_in_halves,
    assert_refused,
    contrib,
    everywhere,
    in_numpy,
    normal,
)
from tests.operators.node_cases import Fed

X, BIAS = 3 * normal(2, 3, 8), normal(8)


@everywhere
def test_gelus_agree_with_onnxruntime(run):
    cases = [
        contrib("Gelu", X),
        contrib("BiasGelu", X, BIAS),
        contrib("FastGelu", X),
        contrib("FastGelu", X, BIAS),
        contrib("QuickGelu", X),
        contrib("QuickGelu", X, alpha=-0.5),
    ]
    assert_agree(run, *cases)
    assert_agree_in_halves(run, *cases)


@in_numpy
def bias_split_gelu(x, bias):
    left, right = np.split(x + bias, 2, -1)
    return [left * right * (1 + np.vectorize(math.erf)(right / math.sqrt(2))) / 2]


@everywhere
def test_the_fusions_of_diffusion_models_follow_their_schemas(run):
    for case, peer in [
        (contrib("BiasSplitGelu", X, BIAS), bias_split_gelu),
        (contrib("BiasAdd", X, BIAS, Fed(normal(2, 3, 8, seed=1))), in_numpy(lambda x, bias, skip: [x + bias + skip])),
    ]:
        assert_agree(run, case, peer=peer)
        assert_agree_in_halves(run, case, peer=peer)


def test_an_odd_width_does_not_split():
    assert_refused(contrib("BiasSplitGelu", X[..., :7], BIAS[:7]), "7 channels do not split")
