"""Connectionist temporal classification. Logits are [time, batch, class]."""

import numpy as np

from onnxcl.converters.handlers.reductions import greatest
from onnxcl.converters.handlers.scans import scan
from onnxcl.converters.handlers.segments import fold_segments, segment_sizes
from onnxcl.converters.handlers.sparse import packed, shifted
from onnxcl.converters.handlers.values import Value, translates

_NEVER = -1e30  # the logarithm of probability 0; with an infinity, gradients would be NaN


def live_steps(logits: Value, lengths: Value) -> Value:
    """Whether a step lies within its sequence, as [time, batch, 1]."""
    steps = logits.size(0).count_up().unsqueeze(1)
    return (steps < lengths.cast(np.int64)).unsqueeze(2)


@translates("CTCGreedyDecoder")
def greedy_decoder(logits: Value, lengths: Value, *, merge_repeated: int = 0, blank_index: int = -1) -> list[Value]:
    """TensorFlow starts from the first class and moves to any greater one, so a NaN wins only there."""
    in_place_of_nan = logits.sizes(2).count_up().equal(0).where(logits.constant(np.inf, logits.dtype), -np.inf)
    best = logits.apply("IsNaN").where(in_place_of_nan, logits).apply("ArgMax", axis=2)
    is_live = live_steps(logits, lengths)
    cost = -is_live.where(logits.apply("GatherElements", best, axis=2), 0).apply("ReduceSum", [0], keepdims=0)
    labels, is_kept = (x.squeeze(2).transpose(1, 0) for x in (best, is_live))
    is_kept &= ~labels.equal(logits.sizes(2) + blank_index if blank_index < 0 else blank_index)
    if merge_repeated:
        is_kept &= ~labels.equal(shifted(labels, -1))
    return [*packed(labels, is_kept), cost]


@translates("CTCLoss")
def loss(
    logits: Value,
    indices: Value,
    labels: Value,
    lengths: Value,
    *,
    preprocess_collapse_repeated: int = 0,
    ctc_merge_repeated: int = 1,
) -> list[Value]:
    """The forward-backward algorithm of Graves et al. (2006). The second result is the gradient."""
    rows, batch, blank = indices.pick(0, axis=1), logits.size(1), logits.sizes(2) - 1
    states, last = _states(rows, labels.cast(np.int64), batch, blank, preprocess_collapse_repeated)
    logarithms, is_live = logits.apply("LogSoftmax", axis=2), live_steps(logits, lengths)
    classes = states.apply("Expand", logits.vector(logits.size(0), 1, 1))
    emitted = logarithms.apply("GatherElements", classes, axis=2).apply("Max", _NEVER)
    numbers = states.sizes(1).count_up()

    def paths(start: Value, reverse: int) -> list[Value]:
        """A path stays in its state, moves on by one, or skips the blank between two labels."""
        moves = numbers.constant([0, 1, 2])
        wanted = numbers.unsqueeze(1) + (moves if reverse else -moves)
        sources = wanted.at_least(0).at_most(states.sizes(1) - 1)
        own = states.unsqueeze(2)
        if ctc_merge_repeated:
            is_allowed = (moves < 2) | ~own.equal(states.apply("Gather", sources, axis=1))
        else:
            is_allowed = ~moves.equal(own.equal(blank).cast(np.int64) * 2)
        zero = logits.constant(0, logits.dtype)
        penalties = (is_allowed & sources.equal(wanted)).where(zero, _NEVER)
        first = numbers.equal(start).where(zero, _NEVER)
        return scan(_extend_paths, [first], [emitted, is_live], [sources, penalties], reverse=reverse)

    (final, forward), (_, backward) = paths(last * 0, reverse=0), paths(last, reverse=1)
    total = ((numbers <= last) & (numbers >= last - 1)).where(final, _NEVER).apply("ReduceLogSumExp", [1])
    is_possible = ~(total < _NEVER / 2)
    visits = is_possible.where(forward + backward - emitted - total, _NEVER).apply("Exp")
    gradient = logarithms.apply("Exp").apply("ScatterElements", classes, -visits, axis=2, reduction="add")
    # More labels than steps are either an error or to be ignored.
    counts = (lengths > 0) & (segment_sizes(rows, batch) <= lengths.cast(np.int64))
    losses = is_possible.where(-total, np.inf).squeeze(1)
    return [counts.where(losses, 0), (is_live & counts.unsqueeze(1)).where(gradient, 0)]


def _states(rows: Value, labels: Value, batch: Value, blank: Value, collapse: int) -> tuple[Value, Value]:
    """Each sequence's labels between blanks, as [batch, state], and the number of its last state, as [batch, 1]."""
    is_kept = labels < blank
    if collapse:
        is_kept &= ~(labels.equal(shifted(labels, -1)) & rows.equal(shifted(rows, -1)))
    ones = is_kept.cast(np.int64)
    counts = fold_segments("add", 0, ones, rows, batch)
    ranks = ones.apply("CumSum", 0, exclusive=1) - counts.apply("CumSum", 0, exclusive=1).apply("Gather", rows)
    places = rows.unsqueeze(1).apply("Concat", ((ranks * 2 + 1) * ones).unsqueeze(1), axis=1)
    blanks = blank.apply("Expand", batch.vector(batch, greatest(counts) * 2 + 1))
    return blanks.apply("ScatterND", places, is_kept.where(labels, blank)), (counts * 2).unsqueeze(1)


def _extend_paths(totals: Value, emitted: Value, is_live: Value, sources: Value, penalties: Value) -> list[Value]:
    arriving = (totals.apply("Gather", sources, axis=1) + penalties).apply("ReduceLogSumExp", [2], keepdims=0)
    return [is_live.where(arriving + emitted, totals)] * 2
