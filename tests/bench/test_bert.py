"""The built-in BERT is the real architecture, at any size of input."""

import math

import numpy as np
import onnx
import pytest

from onnxcl.bench.workload import load_model, make_workload
from onnxcl.models.bert import Sizes, bert, bert_feed
from tests.support import assert_close, run_onnxcl, run_onnxruntime

SMALL = Sizes(layers=2, width=32, heads=4, vocabulary=50, positions=16)


def test_it_is_valid_and_runs_on_the_device():
    model, feed = bert(sizes=SMALL), bert_feed(3, 9, SMALL)
    onnx.checker.check_model(model, full_check=True)
    assert_close(run_onnxcl(model, feed), run_onnxruntime(model, feed))


def test_padding_does_not_change_a_sentence():
    model, feed = bert(sizes=SMALL), bert_feed(1, 12, SMALL)
    length = feed["attention_mask"].sum()
    assert length < 12
    (padded,) = run_onnxruntime(model, feed)
    assert_close([padded[:, :length]], run_onnxruntime(model, {name: x[:, :length] for name, x in feed.items()}))


@pytest.mark.slow
def test_the_base_model_has_the_published_size_and_keeps_its_tokens_apart():
    workload = make_workload("bert-base", load_model("bert-base"), 1)
    # 109,482,240 with the pooler, which an export of the encoder leaves out.
    assert sum(math.prod(x.dims) for x in workload.model.graph.initializer) == 109_482_240 - 768 * 769
    (states,) = run_onnxruntime(workload.model, workload.feed)
    assert states.shape == (1, 128, 768)
    assert np.std(states, axis=1).mean() > 0.3
