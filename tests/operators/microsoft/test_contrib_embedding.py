import numpy as np
import pytest

import onnxcl
from tests.operators.microsoft.contrib_cases import (
    assert_agree,
    assert_agree_in_halves,
    assert_refused,
    contrib,
    everywhere,
    ints,
    normal,
    steps,
)
from tests.operators.node_cases import Fed, pack
from tests.support import assert_close, open_session, run_onnxruntime

IDS, SEGMENT_IDS, MASK = ints([4, 0, 8], [1, 2, 3]), ints([0, 1, 1], [0, 0, 1]), ints([1, 1, 0], [1, 1, 1])
WORDS, POSITIONS, SEGMENTS, (GAMMA, BETA) = normal(9, 8), normal(5, 8), normal(2, 8), normal(2, 8, seed=1)


def embed(segment_ids, segments, *more, ids=IDS, **attributes):
    inputs = ids, segment_ids, WORDS, POSITIONS, segments, GAMMA, BETA, *more
    return contrib("EmbedLayerNormalization", *inputs, **attributes)


@everywhere
def test_embeddings_agree_with_onnxruntime(run):
    cases = [
        embed(Fed(SEGMENT_IDS), SEGMENTS, Fed(MASK), outputs=3, epsilon=0.1),
        embed(None, None, outputs=2),
        embed(None, None, None, Fed(IDS % 5), outputs=3, mask_index_type=1),
        embed(SEGMENT_IDS, SEGMENTS, MASK, ints([4, 2, 2]), outputs=2),
    ]
    assert_agree(run, *cases)
    assert_agree_in_halves(run, *cases[:2])


@everywhere
@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_quantized_embeddings_agree_with_onnxruntime(run, dtype):
    tables = [steps(dtype, *shape, seed=n) for n, shape in enumerate([(9, 8), (5, 8), (2, 8), (8,), (8,)])]
    inputs = [IDS, SEGMENT_IDS, *tables, MASK, *abs(normal(5)) / 50, *steps(dtype, 5)]
    without_segments = [None if place in (1, 4, 10, 15) else x for place, x in enumerate(inputs)]
    assert_agree(run, *(contrib("QEmbedLayerNormalization", *x, outputs=2) for x in (inputs, without_segments)))


def test_an_id_outside_its_table_fails_the_call():
    model, feed = pack([embed(Fed(SEGMENT_IDS), SEGMENTS, Fed(MASK), outputs=2)], 21)
    session = open_session(model)
    assert_close(session.run(None, feed), run_onnxruntime(model, feed))
    for wrong in ({"x0_0": IDS - 1}, {"x0_0": IDS + 1}, {"x0_1": SEGMENT_IDS + 1}):
        with pytest.raises(onnxcl.InputError):
            session.run(None, feed | wrong)


def test_segments_need_both_their_ids_and_their_table():
    assert_refused(embed(SEGMENT_IDS, None), "go together")
