"""The fused attention kernel: its twin on PoCL, and the real instructions wherever the best device has them."""

import numpy as np
import pytest
from onnx.helper import make_node

from onnxcl.models.bert import Sizes, bert, bert_feed
from tests.support import assert_close, make_model, open_session, run_onnxruntime

EMULATED = {"device": "pocl", "backend": "gpu", "units": frozenset({"emulated"})}
ON_EACH = pytest.mark.parametrize(
    "options", [EMULATED, pytest.param({}, marks=pytest.mark.slow)], ids=["emulated", "best"]
)


def attention(queries, keys, depth=16, width=32):
    """The keys of the first block are all masked out, so the softmax starts without a peak."""
    random = np.random.default_rng(0)
    shapes = {"q": (2, queries, depth), "k": (1, depth, keys), "v": (2, keys, width), "mask": (queries, keys)}
    feed = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    feed["mask"][:, : keys - 5] = -np.inf
    feed["mask"][1:, ::2] = 0
    nodes = [
        make_node("MatMul", ["q", "k"], ["scores"]),
        make_node("Mul", ["scores", "scale"], ["scaled"]),
        make_node("Add", ["mask", "scaled"], ["logits"]),
        make_node("Softmax", ["logits"], ["weights"]),
        make_node("MatMul", ["weights", "v"], ["y"]),
    ]
    return make_model(nodes, feed, constants={"scale": np.float32(depth**-0.5)}), feed


@ON_EACH
@pytest.mark.parametrize("precision", ["tf32", "fp16"])
def test_attention_agrees_over_blocks_that_its_sizes_do_not_fill(precision, options):
    model, feed = attention(67, 70)
    session = open_session(model, precision=precision, **options)
    assert_close(session.run(None, feed), run_onnxruntime(model, feed), 2e-3)
    assert options is not EMULATED or session.stats().launches == 1


@pytest.mark.slow
@ON_EACH
@pytest.mark.parametrize("precision", ["tf32", "fp16"])
def test_a_transformer_layer_agrees_as_its_sizes_change(precision, options):
    sizes = Sizes(layers=1, width=128, heads=2, vocabulary=100)
    model = bert(sizes=sizes)
    session = open_session(model, precision=precision, **options)
    for batch, tokens in ((2, 7), (3, 20), (2, 131)):
        feed = bert_feed(batch, tokens, sizes)
        assert_close(session.run(None, feed), run_onnxruntime(model, feed), 3e-3)


def projected(queries, constants, source="x", dtype=np.float32):
    """Attention on three projections. The nodes `queries` lead from "q" to "queries"."""
    random = np.random.default_rng(0)
    feed = {name: random.standard_normal((2, 70, 32)).astype(dtype) for name in dict.fromkeys(("x", source))}
    weights = {f"w{name}": (random.standard_normal((32, 32)) / 6).astype(dtype) for name in "qkv"}
    weights["wq"] *= constants.get("gain", 1)
    nodes = [make_node("MatMul", [source if name == "q" else "x", f"w{name}"], [name]) for name in "qkv"]
    nodes += [
        *queries,
        make_node("Mul", ["k", "c"], ["kc"]),
        make_node("Transpose", ["kc"], ["turned"], perm=[0, 2, 1]),
        make_node("Mul", ["turned", "b"], ["keys"]),
        make_node("MatMul", ["queries", "keys"], ["scores"]),
        make_node("Softmax", ["scores"], ["weights"]),
        make_node("MatMul", ["weights", "v"], ["y"]),
    ]
    return make_model(nodes, feed, constants=weights | constants | {"b": dtype(1.7), "c": dtype(-0.5)}), feed


SCALED = [make_node("Mul", ["q", "a"], ["queries"])]
PADDED = [make_node("Mul", ["q", "a"], ["qa"]), make_node("Pad", ["qa", "pads", "fill"], ["queries"])]
FACTORS = {
    "merged": (SCALED, {"a": np.float32(0.3)}),
    "halves": (SCALED, {"a": np.float16(0.3)}, "x", np.float16),
    "padded": (PADDED, {"a": np.float32(0.3), "pads": np.array([0, 1, 0, 0, 2, 0]), "fill": np.float32(0.5)}),
    "too large until scaled": (SCALED, {"a": np.float32(1e-5), "gain": np.float32(3e4)}, "other"),
}


@ON_EACH
@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("case", FACTORS)
def test_the_factors_of_projected_queries_and_keys_reach_the_scores(case, options):
    model, feed = projected(*FACTORS[case])
    session = open_session(model, precision="fp16", **options)
    assert_close(session.run(None, feed), run_onnxruntime(model, feed), 3e-3)
    assert options is not EMULATED or "attention" in session.explain(feed).launches[-1].kernel
