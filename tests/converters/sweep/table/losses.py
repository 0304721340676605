"""Losses, metrics and CTC"""

import numpy as np

from tests.converters.sweep.rows import Data, Index, Param, Row


def label_places(s, shape):
    """Every sequence has a label."""
    rows = np.sort(np.append(np.arange(s.b), s.rng.integers(0, s.b, shape[0] - s.b)))
    return np.stack([rows, np.arange(len(rows)) - np.searchsorted(rows, rows)], 1)


ROWS = [
    Row(
        "SoftmaxCrossEntropyWithLogits",
        features=(Data("a b"), Data("1 b"), Data("a 1")),
        labels=(Data("a b", 0, 1), Data("1 b", 0, 1)),
    ),
    Row("SparseSoftmaxCrossEntropyWithLogits", features=Data("a b"), labels=Index("a", "b")),
    Row("InTopKV2", predictions=Data("a b"), targets=Index("a", 6, low=-1), k=Param(1, 2, 0, 9), empty="a"),
    Row(
        "CTCGreedyDecoder",
        inputs=Data("t b c"),
        sequence_length=Index("b", lambda s: s.t + 1),
        blank_index=(-1, 0, 1, -2),
        sizes={"t": (1, 9), "c": (2, 4)},
    ),
    Row(
        "CTCBeamSearchDecoder",
        inputs=Data("t b c", without="ties tiny large huge special"),
        sequence_length=Index("b", lambda s: s.t + 1, low=lambda s: s.top_paths - 1),
        beam_width=(3, 2, 8, 100),
        top_paths=(1, 2),
        sizes={"t": (1, 12), "c": (2, 5)},
        empty="",
        note="Of paths whose scores are equal, another may be chosen than in TensorFlow.",
    ),
    Row(
        "CTCLoss",
        inputs=Data("t b c", without="large huge special"),
        labels_indices=Data("n 2", values=label_places),
        labels_values=Index("n", lambda s: s.c - 1),
        sequence_length=Index("b", lambda s: s.t + 1, low=lambda s: 0 if s.ignore_longer_outputs_than_inputs else 4),
        sizes={"t": (4, 8), "b": (1, 3), "c": (2, 4), "n": (3, 4)},
        empty="",
        note="The loss stays finite where a probability underflows in TensorFlow and makes it infinite.",
    ),
]
