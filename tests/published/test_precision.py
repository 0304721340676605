"""What a lower precision does to trained models, on the best device. `pytest -s` shows the figures."""

import re
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import onnx
import pytest
from onnxruntime.transformers.float16 import convert_float_to_float16

import onnxcl
from onnxcl.bench.catalogue import BUILT_INS
from onnxcl.data.model_file import ModelFile
from onnxcl.training.datasets.loading import load_test_set
from tests.published.hub import MINILM, fetch, open_onnxruntime, tokenize
from tests.published.test_minilm import pooled

pytestmark = pytest.mark.slow
FASHION = Path("/usr/share/datasets/fashion-mnist")


def keeps_top_answers(name, ours, theirs, tolerance):
    """Only an answer that ties with the runner-up, within the tolerance, may change."""
    second, first = np.sort(theirs, axis=1)[:, -2:].T
    changed, error = ours.argmax(1) != theirs.argmax(1), np.abs(ours - theirs).max() / np.abs(theirs).max()
    print(f"\n{name}: error {error:.1e}; {changed.sum()} of {len(changed)} top answers change")
    assert error <= tolerance
    assert changed.mean() <= 0.01 and (first - second)[changed].max(initial=0) <= tolerance * np.abs(theirs).max()


@pytest.mark.parametrize("precision", ["tf32", "fp16"])
def test_the_bundled_network_keeps_its_answers(precision):
    model = BUILT_INS["fashion"].load()
    data, name = load_test_set(FASHION, model, ModelFile(), None, None, None), model.graph.input[0].name
    session = onnxcl.InferenceSession(model, precision=precision, fallback="error")
    judge = open_onnxruntime(model.SerializeToString())
    batches = [{name: np.float32(data.x[start : start + 500])} for start in range(0, 10000, 500)]
    ours, theirs = (np.concatenate([x.run(None, feed)[0] for feed in batches]) for x in (session, judge))
    keeps_top_answers(f"Fashion-MNIST, {precision}", ours, theirs, 2e-2)


@pytest.mark.parametrize(("stored", "precision"), [("float32", "tf32"), ("float32", "fp16"), ("float16", "fp32")])
def test_minilm_finds_the_same_nearest_sentences(stored, precision):
    text = " ".join(" ".join(topics.values()).split())
    feed = tokenize(list(dict.fromkeys(re.findall(r"(?<=\. )[A-Z][a-z ,]{40,120}\.", text)))[:200])
    path = fetch(MINILM, "onnx/model.onnx")
    model = path if stored == "float32" else convert_float_to_float16(onnx.load(path), keep_io_types=True)
    session, judge = onnxcl.InferenceSession(model, precision=precision, fallback="error"), open_onnxruntime(path)
    ours, theirs = (pooled(x.run(None, feed)[0], feed["attention_mask"]) for x in (session, judge))
    print(f"\nLeast cosine to onnxruntime's embedding: {(ours * theirs).sum(1).min():.6f}")
    others = 1 - np.eye(len(ours))
    keeps_top_answers(
        f"MiniLM stored in {stored}, {precision}", ours @ ours.T * others, theirs @ theirs.T * others, 5e-3
    )
