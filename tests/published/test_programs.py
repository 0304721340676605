"""Libraries written for onnxruntime, unedited, give the same results under `onnxcl exec` as without it."""

import wave

import numpy as np
import pytest

from tests.published.hub import MINILM, SENTENCES, fetch, fetch_voice
from tests.published.programs import run_both_ways

pytestmark = pytest.mark.slow
EMBED = f"""
import sys
import numpy as np
from fastembed import TextEmbedding
from fastembed.common.model_description import ModelSource, PoolingType

if __name__ == "__main__":
    TextEmbedding.add_custom_model({MINILM!r}, PoolingType.MEAN, True, ModelSource(hf={MINILM!r}), 384)
    model = TextEmbedding({MINILM!r}, specific_model_path=sys.argv[1], cache_dir="models")
    np.save(sys.argv[2], list(model.embed({SENTENCES!r}, batch_size=2)))
"""


def test_fastembed_gives_the_same_embeddings(tmp_path):
    names = ("onnx/model.onnx", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "config.json")
    snapshot = [fetch(MINILM, name) for name in names][-1].removesuffix("config.json")
    (tmp_path / "embed.py").write_text(EMBED)
    ours, theirs = map(np.load, run_both_ways(["embed.py", snapshot], ".npy", tmp_path))
    assert ours.shape == (len(SENTENCES), 384)
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4)


def test_piper_speaks_the_same(tmp_path):
    def samples(path):
        with wave.open(str(path)) as file:
            return np.frombuffer(file.readframes(file.getnframes()), "<i2") / 2**15

    quiet = ["--noise-scale", "0", "--noise-w-scale", "0", "--no-normalize"]
    arguments = ["-m", "piper", "-m", fetch_voice(), *quiet, "-f"]
    ours, theirs = map(samples, run_both_ways(arguments, ".wav", tmp_path, "The ferry leaves at six."))
    assert np.abs(theirs).max() > 0.1
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-3)
