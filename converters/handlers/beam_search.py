"""CTC's prefix beam search (Graves, 2012), on all sequences, beams and classes at once.

A beam's score is kept in two parts, for the paths that end in a blank and for those that end in a label. Beams are
in the order of their scores, and those not yet in use have a score of minus infinity.
"""

from functools import partial

import numpy as np

from onnxcl.converters.handlers.ctc import live_steps
from onnxcl.converters.handlers.scans import log_add_exp, scan
from onnxcl.converters.handlers.sparse import packed, shifted
from onnxcl.converters.handlers.values import Value, translates


@translates("CTCBeamSearchDecoder")
def beam_search(
    logits: Value, lengths: Value, *, beam_width: int, top_paths: int, merge_repeated: int = 1
) -> list[Value]:
    zero, batch = logits.constant(0, logits.dtype), logits.size(1)
    # A step beyond the end of a sequence is a certain blank, which changes nothing.
    only_blank = logits.sizes(2).count_up().equal(logits.sizes(2) - 1).where(zero, -np.inf)
    logarithms = live_steps(logits, lengths).where(logits.apply("LogSoftmax", axis=2), only_blank)
    beams = logits.vector(batch, beam_width)
    start = [
        beams.full([0] + [-np.inf] * (beam_width - 1), logits.dtype),
        beams.full(-np.inf, logits.dtype),
        logits.vector(beams, logits.size(0)).full(-1),
        logits.vector(beams, beam_width).full(True, bool),
    ]
    in_blank, in_label, labels, _ = scan(partial(_advance, beam_width), start, [logarithms])
    is_kept = labels >= 0
    if merge_repeated:
        is_kept &= ~labels.equal(shifted(labels, -1))
    paths = [packed(labels.pick(n, axis=1), is_kept.pick(n, axis=1)) for n in range(top_paths)]
    scores = log_add_exp(in_blank, in_label).apply("Slice", [0], [top_paths], [1])
    return [*(path[part] for part in range(3) for path in paths), scores]


def _advance(
    width: int, in_blank: Value, in_label: Value, labels: Value, is_prefix: Value, logarithms: Value
) -> list[Value]:
    """`labels` is [batch, beam, place], padded with -1. `is_prefix[:, p, c]` says that beam c begins with beam p."""
    total, classes = log_add_exp(in_blank, in_label), logarithms.sizes(1).count_up()
    lengths = (labels >= 0).cast(np.int64).apply("ReduceSum", [2])
    is_last = labels.apply("GatherElements", (lengths - 1).at_least(0), axis=2).equal(classes)
    emitted = _across((classes < classes.sizes() - 1).where(logarithms, -np.inf))
    children = is_last.where(_down(in_blank), _down(total)) + emitted  # [batch, beam, class]

    # A child that is a beam already adds its score to that beam's.
    is_used = total > -np.inf
    is_parent = is_prefix & (lengths + 1).equal(lengths.transpose(0, 2, 1)) & _down(is_used) & _across(is_used)
    has_parent = is_parent.cast(np.int32).apply("ReduceMax", [1], keepdims=0) > 0
    parents = is_parent.cast(np.int32).apply("ArgMax", axis=1, keepdims=0)
    inherited = has_parent.where(_at(is_last, _of_beams(children, parents)), -np.inf)
    is_beam = is_parent.cast(total.dtype).apply("MatMul", is_last.cast(total.dtype)) > 0
    children = (~is_beam).where(children, -np.inf)
    in_label = log_add_exp(in_label + _at(is_last, emitted), inherited)
    in_blank = total + logarithms.apply("Slice", [-1], logarithms.sizes(1), [1])
    total = log_add_exp(in_blank, in_label)

    children = _down(_is_expanded(width, total, children, is_parent, is_last)).where(children, -np.inf)
    scores, chosen = total.apply("Concat", children.apply("Flatten"), axis=1).several(2, "TopK", [width])
    is_old, child = chosen < width, (chosen - width).at_least(0)
    sources, added = is_old.where(chosen, child / classes.sizes()), _down(child.apply("Mod", classes.sizes()))
    ends = _of_beams(lengths, sources)
    labels = (labels.sizes(2).count_up().equal(ends) & ~_down(is_old)).where(added, _of_beams(labels, sources))
    square = is_prefix.sizes()
    is_prefix = _of_beams(is_prefix, sources).apply("GatherElements", _across(sources).apply("Expand", square), axis=2)
    next_labels = labels.transpose(0, 2, 1).apply("GatherElements", ends.apply("Expand", square), axis=1)
    return [
        is_old.where(_of_beams(in_blank, sources), -np.inf),
        is_old.where(_of_beams(in_label, sources), scores),
        labels,
        is_prefix & (_down(is_old) | next_labels.equal(added)),
    ]


def _is_expanded(width: int, total: Value, children: Value, is_parent: Value, is_last: Value) -> Value:
    """TensorFlow expands one beam after another, and skips one that is pushed out before its parent gets to it."""

    def visit(ahead: Value, is_expanded: Value, beam: Value, scores: Value, is_child: Value) -> list[Value]:
        is_visited = is_expanded.apply("Gather", beam.reshape(1), axis=1)
        beats = (_across(scores) > own) & (~_down(is_child) | is_earlier) & _down(is_visited)
        ahead += beats.cast(np.int32).apply("ReduceSum", [2], keepdims=0)
        is_later = beam < beam.constant(range(width))
        return [ahead, is_expanded & ~(is_child & is_visited & is_later & (ahead >= width))]

    own = _down(total)
    ahead = (_across(total) > own).cast(np.int32).apply("ReduceSum", [2], keepdims=0)
    is_earlier = is_last.cast(np.int32).apply("CumSum", 2).equal(0)
    sequences = [total.constant(range(width)), children.transpose(1, 0, 2), is_parent.transpose(1, 0, 2)]
    return scan(visit, [ahead, ahead >= 0], sequences)[1]


def _down(x: Value) -> Value:
    return x.unsqueeze(2)


def _across(x: Value) -> Value:
    return x.unsqueeze(1)


def _of_beams(x: Value, beams: Value) -> Value:
    return x.apply("GatherND", _down(beams), batch_dims=1)


def _at(is_class: Value, scores: Value) -> Value:
    return is_class.where(scores, -np.inf).apply("ReduceMax", [2], keepdims=0)
