import numpy as np
import pytest

from tests.operators.microsoft.contrib_cases import (
    assert_agree,
    assert_agree_in_halves,
    assert_refused,
    contrib,
    everywhere,
    in_numpy,
    normal,
)
from tests.operators.node_cases import Case, Fed
from tests.support import run_onnxcl

X, SKIP = normal(2, 3, 8), normal(2, 3, 8, seed=1)
GAMMA, BETA, BIAS = normal(3, 8)
LAYER_NORMS = [
    contrib("SkipLayerNormalization", X, Fed(SKIP), GAMMA, BETA, BIAS, epsilon=0.1, outputs=4),
    contrib("SkipSimplifiedLayerNormalization", X, Fed(SKIP), GAMMA, BIAS, epsilon=0.1, outputs=4),
    Case("SimplifiedLayerNormalization", X, GAMMA, epsilon=0.1, outputs=2),
    Case("SimplifiedLayerNormalization", X, SKIP[0], axis=1, stash_type=1),
    contrib("SkipLayerNormalization", X, SKIP, GAMMA, None, BIAS),
    *(
        contrib(op, x, skip, GAMMA)
        for op in ("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")
        for x, skip in [(X, SKIP[:1]), (X, SKIP[0]), (X[0], SKIP[0])]
    ),
]


@everywhere
def test_layer_norms_agree_with_onnxruntime(run):
    assert_agree(run, *LAYER_NORMS)
    assert_agree_in_halves(run, *LAYER_NORMS)


def test_layer_norms_run_on_the_device():
    assert_agree(run_onnxcl, *LAYER_NORMS[:3])


@in_numpy
def group_norm(x, gamma, beta, skip=None, bias=None, *, groups, activation, channels_last=1, epsilon=1e-5):
    def to_last(x):
        return x if channels_last else np.moveaxis(x, 1, 3)

    total = to_last(x).astype(np.float64)
    if skip is not None:
        total = total + (skip[:, None, None] if skip.ndim == 2 else to_last(skip)) + (0 if bias is None else bias)
    split = total.reshape(len(x), -1, groups, len(gamma) // groups)
    y = (split - split.mean((1, 3), keepdims=True)) / np.sqrt(split.var((1, 3), keepdims=True) + epsilon)
    y = y.reshape(total.shape) * gamma + beta
    y = y / (1 + np.exp(-y)) if activation else y
    return [z if channels_last else np.moveaxis(z, 3, 1) for z in (y, total)]


@everywhere
def test_group_norms_follow_their_schemas(run):
    cases = []
    for last, shape, pixel in [(1, (2, 3, 5, 8), (2, 1, 1, 8)), (0, (2, 8, 3, 5), (2, 8, 1, 1))]:
        inputs, attributes = (normal(*shape), GAMMA, BETA), {"channels_last": last, "groups": 2}
        cases += [
            contrib("GroupNorm", *inputs, activation=0, **attributes),
            contrib("GroupNorm", *inputs, activation=1, epsilon=0.5, **attributes),
            contrib("SkipGroupNorm", *inputs, Fed(normal(*shape, seed=1)), BIAS, activation=1, outputs=2, **attributes),
            contrib("SkipGroupNorm", *inputs, normal(*pixel), activation=0, outputs=2, **attributes),
            contrib("SkipGroupNorm", *inputs, normal(2, 8), BIAS, activation=0, **attributes),
        ]
    assert_agree(run, *cases, peer=group_norm)
    assert_agree_in_halves(run, *cases[:3], peer=group_norm)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (contrib("SkipLayerNormalization", X, SKIP[:, :1], GAMMA), "does not fit the input"),
        (contrib("SkipLayerNormalization", X, SKIP, GAMMA[:1]), "gamma has shape"),
        (contrib("SkipSimplifiedLayerNormalization", X, SKIP, GAMMA, BIAS[:4]), "the bias has shape"),
        (contrib("GroupNorm", X[None], GAMMA, BETA, groups=3, activation=0), "do not split into 3 groups"),
        (contrib("GroupNorm", X[None], GAMMA, BETA, groups=2), "missing a required .*'activation'"),
    ],
)
def test_shapes_that_do_not_fit_are_refused(case, message):
    assert_refused(case, message)
