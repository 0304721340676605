import numpy as np
import pytest

from tests.operators.packing import Case, assert_agree


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
def test_runs_of_tokens_are_counted_with_their_skips(mode):
    """The specification weighs the n-grams in the order of the pool. The reference weighs the outputs instead."""
    tokens = np.random.default_rng(0).integers(0, 4, (3, 20))
    shared = {
        "mode": mode,
        "pool_int64s": [1, 3, 0, 1, 2, 2, 9, 9, 3, 0, 1],
        "ngram_counts": [0, 2, 8],
        "ngram_indexes": [5, 0, 3, 1, 2, 4],
        "weights": [0.5, 1.0, 1.5, 2.0, 2.5, 3.0],
    }
    assert_agree(
        [
            Case("TfIdfVectorizer", tokens, min_gram_length=1, max_gram_length=3, max_skip_count=2, **shared),
            Case("TfIdfVectorizer", tokens[0], min_gram_length=2, max_gram_length=2, max_skip_count=0, **shared),
        ]
    )
