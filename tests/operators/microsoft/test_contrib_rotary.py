import numpy as np
import pytest

import onnxcl
from tests.operators.microsoft.contrib_cases import (
    assert_agree,
    assert_agree_in_halves,
    assert_falls_back,
    assert_refused,
    contrib,
    everywhere,
    normal,
)
from tests.operators.node_cases import Fed, pack
from tests.support import open_session

X, POSITIONS = normal(2, 3, 16), np.array([[4, 0, 8], [1, 2, 3]])
COS, SIN = np.cos(normal(9, 4)), np.sin(normal(9, 4))


@everywhere
def test_rotary_embedding_agrees_with_onnxruntime(run):
    partial = {"num_heads": 2, "rotary_embedding_dim": 4}
    cases = [
        contrib("RotaryEmbedding", x, Fed(positions), COS[:, :angles], SIN[:, :angles], interleaved=pairs, **attributes)
        for x in (X, normal(2, 2, 3, 8))
        for positions in (POSITIONS, np.array([5]))
        for pairs in (0, 1)
        for angles, attributes in [(4, {}), (4, {"num_heads": 2, "scale": 2.0}), (2, partial)]
    ]
    assert_agree(run, *cases)
    assert_agree_in_halves(run, *cases[:3])


def test_a_position_outside_the_cache_fails_the_call():
    model, feed = pack([contrib("RotaryEmbedding", X, Fed(POSITIONS), COS, SIN)], 21)
    session = open_session(model)
    assert_agree(lambda _, feed: session.run(None, feed), contrib("RotaryEmbedding", X, Fed(POSITIONS), COS, SIN))
    for shift in (-1, 1):
        with pytest.raises(onnxcl.InputError):
            session.run(None, feed | {"x0_1": POSITIONS + shift})


def test_forms_without_a_lowering_fall_back_and_invalid_ones_are_refused():
    assert_falls_back(contrib("RotaryEmbedding", X, POSITIONS, COS, SIN, is_packed_batching=1), "packed batches")
    assert_refused(contrib("RotaryEmbedding", X, POSITIONS, COS, SIN, rotary_embedding_dim=8), "0 heads")
    assert_refused(contrib("RotaryEmbedding", X, POSITIONS[0], COS, SIN), "position_ids must be a scalar")
