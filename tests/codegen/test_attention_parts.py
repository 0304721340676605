"""Attention for a few queries, whose keys are split among the cores."""

import numpy as np
import pytest
from onnx.helper import make_node

from tests.backends import on_backends
from tests.codegen.test_attention import attention
from tests.operators.packing import normal, run_reference
from tests.support import assert_close, make_model, open_session, run_onnxruntime


def is_in_parts(session):
    plan = session._latest[0].variant.executable.plan
    return any("attention_parts" in name or name.startswith("relay") for name in plan.kernels)


@on_backends("cpu", "gpu")
def test_it_agrees_as_the_number_of_keys_changes(options):
    """Only the last keys are visible to the first query, so most parts have no peak."""
    session = open_session(attention(3, 70, 20, 6)[0], **options)
    for keys in (70, 131, 129, 255, 200):
        model, feed = attention(3, keys, 20, 6)
        assert_close(session.run(None, feed), run_onnxruntime(model, feed))
        assert is_in_parts(session)


@pytest.mark.slow
@on_backends()
def test_it_agrees_for_few_keys_and_wide_heads(options):
    for queries, depth, width in [(1, 256, 1), (13, 3, 256)]:
        session = open_session(attention(queries, 300, depth, width)[0], **options)
        for keys in (300, 5000, 17, 6, 2):
            model, feed = attention(queries, keys, depth, width)
            assert_close(session.run(None, feed), run_onnxruntime(model, feed))


@on_backends("cpu", "gpu")
def test_what_is_not_finite_spreads_as_in_a_softmax(options):
    model, _ = attention(3, 70, 20, 6)
    session = open_session(model, **options)
    spoilers = [
        ("mask", (0, slice(None)), -np.inf),
        ("mask", (1, 68), np.inf),
        ("mask", (2, 0), np.nan),
        ("mask", (0, slice(None)), -3e38),
        ("q", (1, 2), 1e15),
        ("k", (0, 3, 69), np.nan),
        ("v", (0, 69, 2), np.inf),
        ("v", (1, 1, 4), np.nan),
    ]
    for name, place, value in spoilers:
        feed = attention(3, 70, 20, 6)[1]
        feed[name][place] = value
        assert_close(session.run(None, feed), run_reference(model, feed))


@pytest.mark.slow
@on_backends()
def test_a_query_that_sees_no_key_gives_zeros_where_the_operator_says_so(options):
    feed = {"q": normal(2, 4, 1, 8), "k": normal(2, 2, 150, 8), "v": normal(2, 2, 150, 8, seed=1)}
    feed["mask"] = np.arange(150) >= np.array([150, 140]).reshape(2, 1, 1, 1)
    model = make_model([make_node("Attention", list(feed), ["y"])], feed, opset=24)
    session = open_session(model, **options)
    (y,) = session.run(None, feed)
    assert_close([y], run_reference(model, feed))
    assert not y[0].any() and is_in_parts(session)
