import pytest

from tests.operators.microsoft.contrib_cases import (
    assert_agree,
    assert_agree_in_halves,
    assert_refused,
    contrib,
    everywhere,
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


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (contrib("SkipLayerNormalization", X, SKIP[:, :1], GAMMA), "does not fit the input"),
        (contrib("SkipLayerNormalization", X, SKIP, GAMMA[:1]), "gamma has shape"),
        (contrib("SkipSimplifiedLayerNormalization", X, SKIP, GAMMA, BIAS[:4]), "the bias has shape"),
    ],
)
def test_shapes_that_do_not_fit_are_refused(case, message):
    assert_refused(case, message)
