import numpy as np
import pytest

import onnxcl
from tests.published.hub import fetch_voice, open_onnxruntime

pytestmark = pytest.mark.slow
SENTENCES = [
    "The ferry leaves at six.",
    "Bread needs only flour and water.",
    "Is it raining?",
    "Come in, and sit down.",
]


def test_the_voice_agrees_with_onnxruntime_on_sentences_of_any_length():
    from piper import PiperVoice

    path = fetch_voice()
    voice, judge = PiperVoice.load(path), open_onnxruntime(path)
    session = onnxcl.InferenceSession(path, fallback="error")
    for sentence in SENTENCES:
        ids = voice.phonemes_to_ids(voice.phonemize(sentence)[0])
        # The scales are the noise, the length and the noise in the durations.
        feed = {"input": np.int64([ids]), "input_lengths": np.int64([len(ids)]), "scales": np.float32([0, 1, 0])}
        (ours,), (theirs,) = session.run(None, feed), judge.run(None, feed)
        assert ours.shape == theirs.shape and np.abs(theirs).max() > 0.1
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-3)
