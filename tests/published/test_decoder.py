import numpy as np
import pytest

import onnxcl
from tests.published.decoder import CACHE, export, generate
from tests.published.hub import open_onnxruntime
from tests.support import assert_close

STEPS = 100


@pytest.mark.parametrize(
    "prompt",
    [[[5, 17, 99, 3, 42]], *(pytest.param(x, marks=pytest.mark.slow) for x in ([[7, 1], [200, 64], [31, 31]], [[9]]))],
    ids=["text", "batch", "one token"],
)
def test_a_decoder_generates_the_same_tokens_from_a_cache_that_grows_on_the_device(prompt, empty_cache):
    model = export()
    judge = open_onnxruntime(model.SerializeToString())
    names = [output.name for output in judge.get_outputs()]
    expected = list(generate(lambda feed: dict(zip(names, judge.run(None, feed), strict=True)), prompt, STEPS))
    assert len({tokens[0] for tokens, _ in expected}) > 20, "a decoder that repeats itself would prove little"

    session, stats = onnxcl.InferenceSession(model, fallback="error"), []
    steps = generate(lambda feed: session.execute(feed, [past for past, _ in CACHE]), prompt, STEPS)
    for (tokens, outputs), (their_tokens, their_outputs) in zip(steps, expected, strict=True):
        assert tokens == their_tokens
        assert all(isinstance(x, onnxcl.Array) for x in outputs.values())
        stats.append(session.stats())
        assert_close([np.asarray(outputs[name]) for name in names], [their_outputs[name] for name in names], 1e-4)
    assert 0 < stats[-1].kernels_built <= 3 * stats[0].kernels_built
    assert len({s.arena_bytes for s in stats}) <= 12, "the arena must grow geometrically"
