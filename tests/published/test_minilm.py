import numpy as np
import onnx
import pytest

import onnxcl
from tests.published.hub import MINILM, SENTENCES, fetch, open_onnxruntime, tokenize
from tests.support import assert_close, run_onnxruntime

pytestmark = pytest.mark.slow


def pooled(states, mask):
    total = (states * mask[..., None]).sum(axis=1)
    return total / np.linalg.norm(total, axis=1, keepdims=True)


def test_minilm_agrees_with_onnxruntime():
    path = fetch(MINILM, "onnx/model.onnx")
    session, judge = onnxcl.InferenceSession(path, fallback="error"), open_onnxruntime(path)
    for feed in (tokenize(SENTENCES), tokenize(SENTENCES[1:3])):
        ours, theirs = session.run(None, feed), judge.run(None, feed)
        assert_close(ours, theirs, 1e-4)
        assert np.abs(ours[0] - theirs[0])[feed["attention_mask"] == 1].max() <= 1e-4


def test_quantised_minilm_gives_the_same_embeddings():
    """A value on the edge of a rounding step may go either way, so the judge runs the graph as it is written.

    With its rewrites, onnxruntime's cosine to itself falls to 0.994 on some processors.
    """
    path, feed = fetch(MINILM, "onnx/model_quantized.onnx"), tokenize(SENTENCES)
    (ours,) = onnxcl.InferenceSession(path, fallback="error").run(None, feed)
    (theirs,) = run_onnxruntime(onnx.load(path), feed)
    cosines = (pooled(ours, feed["attention_mask"]) * pooled(theirs, feed["attention_mask"])).sum(axis=1)
    assert cosines.min() >= 0.995


def test_every_length_takes_few_kernels_and_bounded_memory(empty_cache):
    path, random = fetch(MINILM, "onnx/model.onnx"), np.random.default_rng(0)

    def text(length):
        ids = random.integers(1000, 30000, (1, length))
        return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}

    session, judge, stats = onnxcl.InferenceSession(path, fallback="error"), open_onnxruntime(path), []
    for length in random.permutation(256) + 1:
        outputs = session.run(None, feed := text(length))
        stats.append(session.stats())
        if length < 20 or length % 15 == 1:
            assert_close(outputs, judge.run(None, feed), 1e-4)
    assert stats[0].kernels_built > 0
    assert len({s.kernels_built for s in stats}) <= 3  # calls that built any
    longest = onnxcl.InferenceSession(path, fallback="error")
    longest.run(None, text(256))
    assert max(s.arena_bytes for s in stats) <= 4 * longest.stats().arena_bytes
