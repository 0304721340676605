"""TensorFlow Lite's non-maximum suppression. Its results have a fixed length, and end in zeros."""

import numpy as np

from onnxcl.converters.handlers.values import TO_THE_END, Value, translates

_JUST_BELOW = 1 - 2**-24  # times a positive float32, the one before it


@translates("TFL_NON_MAX_SUPPRESSION_V4", "TFL_NON_MAX_SUPPRESSION_V5")
def non_max_suppression(
    boxes: Value, scores: Value, most: Value, overlap: Value, least_score: Value, sigma: Value | None = None
) -> list[Value]:
    """Unlike TensorFlow and ONNX, it suppresses a box whose overlap equals the threshold: so all, if that is 0."""
    if sigma is not None and sigma.required("soft_nms_sigma") > 0:
        raise ValueError("ONNX has no soft suppression, so soft_nms_sigma must be 0")
    length = most.cast(np.int64).reshape(1)
    wanted = (overlap > 0).where(length, length.apply("Min", 1))
    found = _suppressed(boxes, scores.unsqueeze(0), wanted, overlap * _JUST_BELOW, least_score)[1]
    chosen = [found.cast(np.int32)]
    if sigma is not None:
        chosen.append(scores.apply("Gather", found))
    return [*(_padded(x, length) for x in chosen), found.sizes().reshape().cast(np.int32)]


@translates("TFL_TFLite_Detection_PostProcess")
def detection_postprocess(
    encodings: Value,
    scores: Value,
    anchors: Value,
    *,
    max_detections: int,
    max_classes_per_detection: int,
    num_classes: int,
    nms_score_threshold: float,
    nms_iou_threshold: float,
    y_scale: float,
    x_scale: float,
    h_scale: float,
    w_scale: float,
    use_regular_nms: int = 0,
    detections_per_class: int = 100,
) -> list[Value]:
    """Regular suppression is class by class. The fast kind is of all boxes together, each by its best score."""
    boxes = _decoded(encodings.squeeze(0), anchors, [y_scale, x_scale, h_scale, w_scale])
    scores = scores.squeeze(0).apply("Slice", [-num_classes], [TO_THE_END], [1])  # without the background
    # A score that equals the threshold passes. A device may flush the float below 0.
    least = np.float32(nms_score_threshold)
    below = min(np.nextafter(least, np.float32(-np.inf)), least - np.finfo(np.float32).tiny)
    limits = (scores.constant(x, np.float32) for x in (nms_iou_threshold, below))
    most = scores.constant([max_detections])
    if use_regular_nms:
        each = scores.constant([min(detections_per_class, max_detections)])
        classes, found = _suppressed(boxes, scores.transpose(1, 0), each, *limits)
        candidates = scores.reshape(-1).apply("Gather", found * scores.sizes(1) + classes)
        count = candidates.sizes().apply("Min", most)
        best, order = candidates.several(2, "TopK", count)
        results = [boxes.apply("Gather", found.apply("Gather", order)), classes.apply("Gather", order), best]
    else:
        found = _suppressed(boxes, scores.apply("ReduceMax", [1], keepdims=0).unsqueeze(0), most, *limits)[1]
        count, kept = found.sizes(), min(max_classes_per_detection, num_classes)
        best, classes = scores.apply("Gather", found).several(2, "TopK", [kept])
        repeated = boxes.apply("Gather", found.unsqueeze(1).apply("Expand", [1, kept]))
        unused = [0, max_classes_per_detection - kept]
        results = [
            x.apply("Pad", unused, None, [1]).reshape(count * max_classes_per_detection, *row)
            for x, row in ((repeated, [4]), (classes, []), (best, []))
        ]
    length = most * max_classes_per_detection
    return [*(_padded(x.cast(np.float32), length).unsqueeze(0) for x in results), count.cast(np.float32)]


def _decoded(encodings: Value, anchors: Value, scales: list[float]) -> Value:
    """Corners, from centres and sizes that are relative to the anchors'. Key points may follow them."""
    scaled = encodings.apply("Slice", [0], [4], [1]) / encodings.constant(scales, np.float32)
    shift, growth = scaled.split(2, axis=1)
    origin, size = anchors.split(2, axis=1)
    centre, half = shift * size + origin, growth.apply("Exp") * size * 0.5
    return (centre - half).apply("Concat", centre + half, axis=1)


def _suppressed(boxes: Value, scores: Value, *limits: Value) -> tuple[Value, Value]:
    """The class and the number of each box that stays."""
    found = boxes.unsqueeze(0).apply("NonMaxSuppression", scores.unsqueeze(0), *(x.reshape(1) for x in limits))
    return found.pick(1, axis=1), found.pick(2, axis=1)


def _padded(x: Value, length: Value) -> Value:
    return x.apply("Pad", x.vector(0, length - x.size(0)), None, [0])
