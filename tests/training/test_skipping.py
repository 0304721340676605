"""A step on a batch with a bad index raises an error, and nothing is learnt from it."""

import numpy as np
import pytest
from onnx.helper import make_node

import onnxcl
from tests.support import make_model
from tests.training.small_models import assert_same_weights, classifier, points


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_training_goes_on_after_a_bad_label_as_if_that_batch_had_not_come(precision):
    x, y = points()
    setup = {"precision": precision, "loss": "cross_entropy", "optimizer": onnxcl.SGD(0.1, momentum=0.9)}
    spared, troubled = (onnxcl.Trainer(classifier(), **setup) for _ in range(2))
    for trainer in (spared, troubled):
        trainer.step(x, y)
    with pytest.raises(onnxcl.InputError, match="out of range"):
        float(troubled.step(x, np.append(y[:-1], 3)))
    assert float(troubled.step(x, y)) == float(spared.step(x, y))
    assert_same_weights(troubled, spared)


@pytest.mark.parametrize("place", [0, 1], ids=["read", "unread"])
def test_a_token_beyond_its_table_is_reported_and_changes_no_weight(place):
    nodes = [make_node("Gather", ["table", "x"], ["rows"]), make_node("Gather", ["rows", "first"], ["y"], axis=1)]
    x, y = np.array([[0, -5], [4, 1]]), np.ones((2, 3), np.float32)
    model = make_model(nodes, {"x": x}, constants={"table": np.zeros((5, 3), np.float32), "first": np.array(0)})
    trainer = onnxcl.Trainer(model, loss="squared_error", optimizer=onnxcl.SGD(0.1), trainable=["table"])
    trainer.step(x, y)
    before = trainer.weights()
    assert before["table"].any()
    x[1, place] = 5
    with pytest.raises(onnxcl.InputError, match=r"Gather.* out of range"):
        float(trainer.step(x, y))
    assert_same_weights(trainer, before)
