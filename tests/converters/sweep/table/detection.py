"""Detection"""

import numpy as np

from tests.converters.sweep.rows import Data, Param, Row


def boxes(s, shape):
    """They overlap often. Some are flipped, and on a grid some are equal or empty."""
    corners = s.rng.uniform(-0.2, 0.6, shape) + np.array([0, 0, 0.6, 0.6])
    corners = np.where(s.rng.random((*shape[:-1], 1)) < 0.2, corners[..., ::-1], corners)
    return np.round(corners * 2) / 2 if s.kind == "ties" else corners


def distinct_scores(s, shape):
    return s.rng.permutation(np.linspace(-0.9, 1, np.prod(shape))).reshape(shape)


BOXES = dict(boxes=Data("b 4", values=boxes), sizes=dict(b=(1, 12)))
LIMITS = dict(max_output_size=Param(4, 0, 20), iou_threshold=Param(0.5, 0.0, 0.25, 1.0))
LEAST = Param(-np.inf, 0.0, 0.5)

ROWS = [
    Row("NonMaxSuppressionV2", **BOXES, scores=Data("b"), **LIMITS),
    Row("NonMaxSuppressionV3 NonMaxSuppressionV4", **BOXES, scores=Data("b"), **LIMITS, score_threshold=LEAST),
    Row(
        "NonMaxSuppressionV5",
        **BOXES,
        scores=Data("b", low=0),
        **LIMITS,
        score_threshold=LEAST,
        soft_nms_sigma=Param(0.0, 0.5, 2.0),
        note="With a soft_nms_sigma, boxes whose scores are negative may come in another order.",
    ),
    Row(
        "CombinedNonMaxSuppression",
        boxes=(Data("n b 1 4", values=boxes), Data("n b c 4", values=boxes)),
        scores=Data("n b c", values=distinct_scores),
        max_output_size_per_class=Param(3, 1, 20),
        max_total_size=Param(5, 1, 30),
        iou_threshold=LIMITS["iou_threshold"],
        score_threshold=LEAST,
        sizes=BOXES["sizes"],
        empty="nb",
        note="TensorFlow leaves the order of equal scores open, and loses boxes whose scores are below -1.",
    ),
]
