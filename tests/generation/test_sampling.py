import ml_dtypes
import numpy as np
import pytest

from onnxcl import ModelError
from onnxcl.generation.sampling import Sampler

TYPES = [np.float32, np.float16, ml_dtypes.bfloat16]
TOKENS, CHANCES = [1100, 3, 700, 511], np.array([0.5, 0.25, 0.15, 0.1])


@pytest.mark.parametrize("dtype", TYPES)
def test_at_temperature_0_the_first_of_the_likeliest_tokens_is_taken(dtype):
    random = np.random.default_rng(0)
    for mean in (0, -100, 100):
        logits = random.normal(mean, 1, 3000).astype(dtype)
        logits[5] = -np.inf
        assert Sampler([0], temperature=0).choose(logits.copy()) == logits.astype(np.float64).argmax()


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, CHANCES),
        ({"temperature": 0.5}, CHANCES**2),
        ({"temperature": 1e-20}, [1, 0, 0, 0]),
        ({"top_k": 3}, [0.5, 0.25, 0.15, 0]),
        ({"top_k": 9999}, CHANCES),
        ({"top_p": 0.7}, [0.5, 0.25, 0, 0]),
        ({"top_p": 1e-9}, [1, 0, 0, 0]),
        ({"top_k": 3, "top_p": 0.8}, [0.5, 0.25, 0, 0]),  # 0.8 of what top-k has left
    ],
)
def test_tokens_are_drawn_as_often_as_they_are_likely(options, weights, dtype):
    logits = np.full(1200, -np.inf, dtype)
    logits[TOKENS] = np.log(CHANCES) + 1.5
    sampler, draws = Sampler([0], seed=0, **options), 1500
    counts = np.bincount([sampler.choose(logits.copy()) for _ in range(draws)], minlength=len(logits))[TOKENS]
    expected = draws * np.divide(weights, np.sum(weights))
    assert counts.sum() == draws
    assert (abs(counts - expected) <= 4 * np.sqrt(expected)).all()


@pytest.mark.parametrize("size", [7, 512, 5000])
def test_top_k_draws_from_just_the_likeliest_tokens(size):
    logits = np.random.default_rng(0).permutation(size).astype(np.float32)
    logits[-1] = size
    sampler = Sampler([0], temperature=1e6, top_k=6, seed=0)
    assert {sampler.choose(logits.copy()) for _ in range(200)} == set(np.argsort(logits)[-6:])


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("logits", [[8, 7, 5, 1], [-4, -5, -7, -20]])
def test_tokens_of_the_prompt_and_the_answer_are_penalised_once(logits, dtype):
    sampler = Sampler([0, 0], temperature=0, repetition_penalty=2)
    assert [sampler.choose(np.array(logits, dtype)) for _ in range(4)] == [1, 2, 0, 0]


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("logits", [[1, np.nan], [1, -np.nan], [-np.nan, -np.nan], [1, np.inf], [-np.inf, -np.inf]])
def test_logits_that_are_not_finite_are_an_error(logits, dtype):
    with pytest.raises(ModelError, match="logits are"):
        Sampler([0], temperature=0).choose(np.array(logits, dtype))
