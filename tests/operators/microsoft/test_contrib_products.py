import itertools

import numpy as np

from tests.operators.microsoft.contrib_cases import (
    assert_agree,
    assert_agree_in_halves,
    assert_falls_back,
    assert_refused,
    contrib,
    everywhere,
    normal,
)
from tests.operators.node_cases import Case, Fed, pack
from tests.support import run_onnxruntime

IMAGE, FILTERS, BIAS = normal(2, 4, 6, 5), normal(6, 2, 3, 2), normal(6)
WINDOW = {"group": 2, "pads": [1, 0, 2, 1], "strides": [2, 1], "dilations": [1, 2]}


@everywhere
def test_fused_matmul_agrees_over_its_transposes(run):
    def stored(x, batch, matrix):
        x = x.swapaxes(-1, -2) if matrix else x
        return np.ascontiguousarray(np.moveaxis(x, -2, 0) if batch else x)

    a, b = normal(2, 3, 4, 5), normal(2, 3, 5, 6)
    cases = [
        contrib("FusedMatMul", stored(a, p, q), stored(b, r, s), transBatchA=p, transA=q, transBatchB=r, transB=s)
        for p, q, r, s in itertools.product((0, 1), repeat=4)
    ]
    cases += [
        contrib("FusedMatMul", a, normal(6, 5), transB=1, alpha=0.3),
        contrib("FusedMatMul", normal(5), b, transA=1),
        contrib("FusedMatMul", a, normal(5), transB=1),
    ]
    assert_agree(run, *cases)
    assert_agree_in_halves(run, *cases[15:17])


@everywhere
def test_fused_gemm_agrees_over_its_activations(run):
    activations = {name: {} for name in ("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh")}
    activations |= {name: {"activation_alpha": 0.3} for name in ("Elu", "LeakyRelu", "ThresholdedRelu")}
    activations["HardSigmoid"] = {"activation_alpha": 0.3, "activation_beta": 0.4}
    activations["Selu"] = {"activation_alpha": 0.3, "activation_gamma": 1.4}
    a, b = normal(3, 5), normal(5, 6)
    cases = [contrib("FusedGemm", a.T, b.T, BIAS, transA=1, transB=1, alpha=0.5, beta=2.0, activation="Relu")]
    cases += [contrib("FusedGemm", a, b, activation=name, **more) for name, more in activations.items()]
    assert_agree(run, *cases)
    assert_agree_in_halves(run, *cases[:3])


@everywhere
def test_fused_conv_agrees_over_its_activations(run):
    activations = {name: {} for name in ("Relu", "Sigmoid", "Tanh")}
    for name, parameters in {"LeakyRelu": [0.3], "Clip": [-0.5, 1.5], "HardSigmoid": [0.3, 0.4]}.items():
        activations[name] = {"activation_params": parameters}
    residual = Fed(normal(2, 6, 4, 4))
    cases = [
        contrib("FusedConv", IMAGE, FILTERS, BIAS, residual, activation="Relu", **WINDOW),
        contrib("FusedConv", IMAGE, FILTERS, None, residual, **WINDOW),
        *(contrib("FusedConv", IMAGE, FILTERS, activation=name, group=2, **more) for name, more in activations.items()),
    ]
    assert_agree(run, *cases)
    assert_agree_in_halves(run, *cases[:2])


@everywhere
def test_nhwc_conv_is_conv_with_the_channels_of_both_inputs_last(run):
    def peer(model, feed):
        (y,) = run_onnxruntime(*pack([Case("Conv", IMAGE, FILTERS, BIAS, **WINDOW)], 21))
        return [np.moveaxis(y, 1, 3)]

    inputs = np.moveaxis(IMAGE, 1, 3), np.moveaxis(FILTERS, 1, 3), BIAS
    assert_agree(run, contrib("NhwcConv", *inputs, kernel_shape=[3, 2], **WINDOW), peer=peer)


def test_an_activation_must_be_known_and_have_its_parameters():
    assert_falls_back(contrib("FusedGemm", normal(3, 5), normal(5, 6), activation="ScaledTanh"), "'ScaledTanh' has no")
    assert_refused(contrib("FusedGemm", normal(3, 5), normal(5, 6), activation="Elu"), "needs a value for alpha")
    assert_refused(contrib("FusedConv", IMAGE, FILTERS, group=2, activation="Clip"), "needs 2 activation_params")
