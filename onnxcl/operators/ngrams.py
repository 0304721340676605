"""Counting runs of integer tokens."""

from collections.abc import Sequence

import numpy as np

from onnxcl.errors import ModelError, UnsupportedError
from onnxcl.graph.algorithms import scatter
from onnxcl.graph.dtypes import FLOAT32, INT32, INT64, Data
from onnxcl.graph.tensor import Tensor, concat, constant, full, iota, where
from onnxcl.operators.axes import along
from onnxcl.operators.registry import operator


@operator("TfIdfVectorizer", since=9)
def tf_idf_vectorizer(
    x: Tensor,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: str,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int] = (),
    pool_strings: Sequence[str] = (),
    weights: Sequence[float] = (),
) -> Tensor:
    if pool_strings:
        raise UnsupportedError("string tensors have no kernels")
    if mode not in ("TF", "IDF", "TFIDF") or x.rank not in (1, 2):
        raise ModelError(f"there is no mode {mode!r} for tokens of shape {x.shape}")
    pools = np.split(np.array(pool_int64s, INT64), ngram_counts)[1:]
    sizes = [divmod(pool.size, length) for length, pool in enumerate(pools, 1)]
    if any(rest for _, rest in sizes) or sum(count for count, _ in sizes) != len(ngram_indexes):
        raise ModelError("the pool does not hold one n-gram for each of ngram_indexes")
    if min(ngram_indexes, default=-1) < 0 or not 1 <= min_gram_length <= max_gram_length or max_skip_count < 0:
        raise ModelError("an index, a length or the skip count is out of range")
    width = max(ngram_indexes) + 1
    if len(weights) not in (0, len(ngram_indexes)):
        raise ModelError(f"it has {len(weights)} weights for {len(ngram_indexes)} n-grams")
    if mode == "IDF" and len(set(ngram_indexes)) < len(ngram_indexes):
        raise UnsupportedError("several n-grams set one output")
    rows = x.cast(INT64).reshape(x.shape if x.rank == 2 else (1, *x.shape))
    counts = []
    for length, pool in enumerate(pools, 1):
        strides = max_skip_count + 1 if length > 1 else 1
        wanted = min_gram_length <= length <= max_gram_length
        counts.append(_occurrences(rows, pool.reshape(-1, length), strides if wanted else 0))
    scores = concat(counts, 0).cast(FLOAT32)
    scores = scores.minimum(1) if mode == "IDF" else scores
    if weights and mode != "TF":
        scores = scores * along(constant(weights, FLOAT32), 0, 2)
    y = scatter(full((width, rows.shape[0]), 0, FLOAT32), [constant(ngram_indexes, INT64)], scores, "add")
    return y.move_axis(0, 1).reshape((*x.shape[:-1], width))


def _occurrences(rows: Tensor, grams: Data, strides: int) -> Tensor:
    """[n-grams, rows]: how often each occurs with its tokens 1, 2, … or `strides` apart."""
    (count, length), lines = grams.shape, rows.shape[0]
    strides = sum(1 for stride in range(1, strides + 1) if (length - 1) * stride < rows.shape[1])
    if not count or not strides:
        return full((count, lines), 0, INT32)
    # Each n-gram is numbered by the number of its beginning and that of its last token. What is not in the pool gets
    # the number after the last, and so does all that begins with it.
    vocabulary, words = np.unique(grams, return_inverse=True)
    words, tokens = words.reshape(grams.shape), _place_in(vocabulary, rows)
    windows = concat([tokens.window(1, length, 1, stride) for stride in range(1, strides + 1)], 1)
    parts = [windows.slice(2, place, 1).reshape(windows.shape[:2]) for place in range(length)]
    base, known, numbers, found = len(vocabulary) + 1, vocabulary, words[:, 0], parts[0]
    for place in range(1, length):
        known, numbers = np.unique(numbers * base + words[:, place], return_inverse=True)
        found = _place_in(known, found * base + parts[place])
    places = found * lines + along(iota(lines), 0, 2)
    totals = scatter(full([(len(known) + 1) * lines], 0, INT32), [places], full(places.shape, 1, INT32), "add")
    return totals.reshape((len(known) + 1, lines)).gather(0, constant(numbers, INT64))


def _place_in(ordered: Data, keys: Tensor) -> Tensor:
    """By bisection. A key that is missing gets the place after the last."""
    table, size, low = constant(ordered, INT64), len(ordered), constant(0, INT64)
    while size > 1:
        low = low + (table.gather(0, low + size // 2) <= keys).cast(INT64) * (size // 2)
        size -= size // 2
    return where(table.gather(0, low).equal(keys), low, len(ordered))
