"""Non-maximum suppression: keeping the best of boxes that overlap."""

import numpy as np

from onnxcl.converters.handlers.scans import scan
from onnxcl.converters.handlers.values import Value, translates


@translates("NonMaxSuppressionV2", "NonMaxSuppressionV3")
def suppress(boxes: Value, scores: Value, limit: Value, overlap: Value, least: Value | None = None) -> Value:
    """`overlap` is the most that a box may have with a better one, and a score must exceed `least`."""
    least = scores.constant(np.finfo(np.float32).min, np.float32) if least is None else least
    rows = _selected(boxes.unsqueeze(0), scores.unsqueeze(0, 1), limit, overlap, least)
    return rows.pick(2, axis=1).cast(np.int32)


@translates("NonMaxSuppressionV4")
def suppress_and_count(
    boxes: Value, scores: Value, limit: Value, overlap: Value, least: Value, *, pad_to_max_output_size: int = 0
) -> list[Value]:
    return _counted([suppress(boxes, scores, limit, overlap, least)], limit, pad_to_max_output_size)


@translates("NonMaxSuppressionV5")
def suppress_with_scores(
    boxes: Value,
    scores: Value,
    limit: Value,
    overlap: Value,
    least: Value,
    sigma: Value,
    *,
    pad_to_max_output_size: int = 0,
) -> list[Value]:
    if sigma.known == 0:
        picks = suppress(boxes, scores, limit, overlap, least)
        return _counted([picks, scores.apply("Gather", picks)], limit, pad_to_max_output_size)
    floats = (x.cast(np.float32) for x in (boxes, scores, overlap, least, sigma))
    picks, lowered = _suppress_softly(limit.cast(np.int64), *floats)
    return _counted([picks.cast(np.int32), lowered.cast(scores.dtype)], limit, pad_to_max_output_size)


@translates("CombinedNonMaxSuppression")
def suppress_by_class(
    boxes: Value,
    scores: Value,
    per_class: Value,
    total: Value,
    overlap: Value,
    least: Value,
    *,
    pad_per_class: int = 0,
    clip_boxes: int = 1,
) -> list[Value]:
    """Each class is suppressed alone, and the best of all classes are an image's results."""
    batch, count, classes = map(scores.size, range(3))
    per_class, total = (x.cast(np.int64).reshape(1) for x in (per_class, total))
    scores = scores.transpose(0, 2, 1)
    if boxes.shape[2] == 1:
        boxes = boxes.squeeze(2)
        rows = _selected(boxes, scores, per_class, overlap, least)
        image, kind = rows.pick(0, axis=1), rows.pick(1, axis=1)
    else:
        boxes = boxes.transpose(0, 2, 1, 3).apply("Expand", boxes.vector(1, classes, 1, 1))
        boxes, scores = boxes.reshape(batch * classes, count, 4), scores.reshape(batch * classes, 1, count)
        rows = _selected(boxes, scores, per_class, overlap, least)
        image, kind = rows.pick(0, axis=1) / classes, rows.pick(0, axis=1).apply("Mod", classes)
    corners = boxes.apply("GatherND", rows.apply("Gather", [0, 2], axis=1))
    corners = corners.apply("Clip", 0, 1) if clip_boxes else corners
    scores = scores.apply("GatherND", rows)

    # The rows come image by image. Slots that an image leaves empty point to a further row, of zeros.
    size = total.apply("Min", per_class * classes) if pad_per_class else total
    images, spare = batch.count_up().unsqueeze(1), rows.size(0)
    start, end = (before.cast(np.int64).apply("ReduceSum", [1]) for before in (image < images, image <= images))
    slots = start + (per_class.apply("Min", count) * classes).apply("Max", size).count_up()
    slots = (slots < end).where(slots, spare)
    ranks = scores.apply("Pad", [0, 1], -np.inf).apply("Gather", slots).several(2, "TopK", size, axis=1)[1]
    best = slots.apply("GatherElements", ranks, axis=1)
    padded = corners.apply("Pad", [0, 0, 1, 0]), scores.apply("Pad", [0, 1]), kind.cast(np.float32).apply("Pad", [0, 1])
    found = (end - start).apply("Min", size).squeeze(1)
    return [*(x.apply("Gather", best) for x in padded), found.cast(np.int32)]


def _selected(boxes: Value, scores: Value, limit: Value, overlap: Value, least: Value) -> Value:
    """Rows of the image, the class and the box."""
    boxes, scores, overlap, least = (x.cast(np.float32) for x in (boxes, scores, overlap, least))
    return boxes.apply("NonMaxSuppression", scores, limit.cast(np.int64), overlap, least)


def _counted(vectors: list[Value], limit: Value, is_padded: int) -> list[Value]:
    count = vectors[0].sizes()
    if is_padded:
        vectors = [x.apply("Pad", x.vector(0, limit.cast(np.int64).reshape(1) - count)) for x in vectors]
    return [*vectors, count.reshape().cast(np.int32)]


def _suppress_softly(
    limit: Value, boxes: Value, scores: Value, overlap: Value, least: Value, sigma: Value
) -> list[Value]:
    """Soft-NMS: each iteration picks the best box, and lowers the scores of the others by how much they overlap it."""
    # A further box that is never picked gives every iteration something to look at.
    boxes, scores = boxes.apply("Pad", [0, 0, 1, 0]), (scores > least).where(scores, -np.inf)
    scores = scores.apply("Pad", [0, 1], -np.inf)
    numbers, is_soft = scores.sizes().count_up(), sigma > 0
    decay = -0.5 / is_soft.where(sigma, np.inf)

    def take_best(scores: Value, _iteration: Value, boxes: Value) -> list[Value]:
        pick = scores.apply("ArgMax", keepdims=0)
        iou = _overlaps(boxes, pick)
        lowered = scores * (iou * iou * decay).apply("Exp")
        stays = (lowered > least) & ((iou <= overlap) | is_soft) & ~pick.equal(numbers)
        return [stays.where(lowered, -np.inf), pick, scores.apply("Gather", pick)]

    _, picks, best = scan(take_best, [scores], [numbers.part(0, limit.at_least(1).reshape(1))], [boxes])
    count = (best > least).cast(np.int64).apply("ReduceSum").apply("Min", limit)
    return [picks.part(0, count), best.part(0, count)]


def _overlaps(boxes: Value, pick: Value) -> Value:
    """The intersection over the union of each box with the picked one. Either pair of corners may describe a box."""
    first, second = boxes.split(2, axis=1)
    low, high = first.apply("Min", second), first.apply("Max", second)
    sides = high.apply("Min", high.apply("Gather", pick)) - low.apply("Max", low.apply("Gather", pick))
    common, area = (x.apply("ReduceProd", [1], keepdims=0) for x in (sides.apply("Max", 0), high - low))
    return (common > 0).where(common / (area + area.apply("Gather", pick) - common), 0)
