"""TensorFlow Lite: convolutions, images and detection, with MediaPipe's operators"""

from dataclasses import replace

import numpy as np

from tests.converters.sweep.lite import LiteRow, bias, weights
from tests.converters.sweep.rows import Data, Param
from tests.converters.sweep.table.lite_math import FLAGS, FUSED

IMAGE = Data("n h w c")
FINITE = Data("n h w c", without="special")
VOLUME = Data("n d h w c", without="special huge")
NAN = "Without XNNPACK, the interpreter clamps an infinity to the largest float, and may lose a NaN."
SIZES = dict(sizes=dict(d=(4, 5), h=(5, 8), w=(5, 8)), empty="n")
WINDOW = dict(
    note=NAN, padding=("SAME", "VALID"), stride_h=(1, 2), stride_w=(1, 3), fused_activation_function=FUSED, **SIZES
)
DILATIONS = dict(dilation_h_factor=(1, 2), dilation_w_factor=(1, 2))
DEPTH = dict(stride_d=(1, 2), dilation_d_factor=(1, 2), table="Conv3D", types="float32")
PRODUCT_TYPES = "float32 hybrid qint8 quint8 qint16"
BOXES = Data("a 4", values=lambda s, shape: s.rng.integers(0, 3, shape) + np.array([0, 0, 3, 3]))
SCORES = Data("a", values=lambda s, shape: s.rng.permutation(shape[0]) / 8)
SUPPRESSION = dict(boxes=BOXES, scores=SCORES, most=Param(3, 9), overlap=Param(0.5, 0.25, 0.0), least=Param(-1.0, 0.25))
MEDIAPIPE = dict(types="float32", empty="")
GENTLE = Data("1 h w c", without="special")
MATRIX = Data("1 4 4", values=lambda s, shape: np.eye(4) + s.rng.uniform(-0.4, 0.4, shape))


def transposed_shape(s):
    """Of a result that the forward convolution would take to the size of x."""
    axes = (
        zip("dhw", (s.d, s.h, s.w), (2, 3, 2), strict=True)
        if s.rank == 3
        else zip("hw", (s.h, s.w), (3, 2), strict=True)
    )
    sizes = []
    for axis, size, window in axes:
        stride, dilation = getattr(s, f"stride_{axis}"), getattr(s, f"dilation_{axis}_factor") if s.rank == 3 else 1
        reach = 1 if s.padding == "SAME" else (window - 1) * dilation + 1
        sizes.append((size - 1) * stride + reach + (stride - 1) * s.is_longest)
    return [s.n, *sizes, s.k]


def depthwise_kernel(s):
    return replace(weights(f"1 3 2 {3 * s.times}")(s), channel_axis=3 if s.T in ("hybrid", "qint8") else None)


def anchors(s):
    return np.concatenate([s.rng.uniform(0, 1, (12, 2)), s.rng.uniform(0.3, 0.8, (12, 2))], 1).astype(np.float32)


ROWS = [
    LiteRow(
        "CONV_2D",
        x=IMAGE,
        kernel=(weights("k 3 2 c"), weights("k 1 1 c")),
        offset=bias("k"),
        **WINDOW,
        **DILATIONS,
        types=PRODUCT_TYPES,
    ),
    LiteRow(
        "CONV_2D",
        label="in groups",
        x=Data("n h w 6"),
        kernel=weights("4 3 2 3"),
        offset=bias("4"),
        **WINDOW,
        types="float32 qint8",
    ),
    LiteRow(
        "DEPTHWISE_CONV_2D",
        x=Data("n h w 3", without="special"),
        kernel=depthwise_kernel,
        offset=bias(lambda s: f"{3 * s.times}"),
        depth_multiplier=(lambda s: s.times, 0),
        vary=dict(times=(1, 2)),
        **WINDOW,
        **DILATIONS,
        types=PRODUCT_TYPES,
    ),
    LiteRow(
        "CONV_3D",
        x=VOLUME,
        kernel=weights("2 3 2 c k"),
        offset=(bias("k"), None),
        **WINDOW,
        **DILATIONS,
        **DEPTH,
    ),
    LiteRow(
        "TRANSPOSE_CONV",
        shape=Param(transposed_shape),
        kernel=weights("k 3 2 c"),
        x=IMAGE,
        offset=(bias("k"), []),
        vary=dict(rank=[2], is_longest=(True, False)),
        **WINDOW,
        types=PRODUCT_TYPES,
    ),
    LiteRow(
        "CONV_3D_TRANSPOSE",
        shape=Param(transposed_shape),
        kernel=weights("2 3 2 k c"),
        x=VOLUME,
        offset=(bias("k"), []),
        vary=dict(rank=[3], is_longest=(True, False)),
        **WINDOW,
        **DILATIONS,
        **DEPTH,
    ),
    LiteRow(
        "AVERAGE_POOL_2D MAX_POOL_2D L2_POOL_2D",
        x=FINITE,
        filter_height=(2, 3),
        filter_width=(2, 1, 4),
        **WINDOW,
        table="Pool2D",
    ),
    LiteRow(
        "LOCAL_RESPONSE_NORMALIZATION",
        x=IMAGE,
        radius=(1, 2),
        bias=(1.0, 2.0),
        alpha=(1.0, 0.1),
        beta=(0.5, 0.75),
        empty="n",
    ),
    LiteRow(
        "RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR",
        x=FINITE,
        steps=lambda s: 512 if s.T == "qint16" else 2,
        note="The interpreter places a quantised image's samples to ten bits, and the export places them exactly.",
        size=Param([10, 12], [3, 7], [1, 4]),
        align_corners=lambda s: s.grid == "corners",
        half_pixel_centers=lambda s: s.grid == "centres",
        vary=dict(grid=("centres", "corners", "plain")),
        **SIZES,
    ),
    LiteRow("DEPTH_TO_SPACE", x=Data("n h w 8"), block_size=2),
    LiteRow("SPACE_TO_DEPTH", x=Data("n 4 6 c"), block_size=2),
    LiteRow(
        "SPACE_TO_BATCH_ND",
        x=Data("n 4 5 c"),
        block=Param([2, 3], [1, 2]),
        paddings=Param([[0, 0], [1, 0]], [[1, 1], [3, 4]]),
    ),
    LiteRow(
        "BATCH_TO_SPACE_ND",
        x=Data("6 h w c"),
        block=Param([2, 3], [1, 2]),
        crops=Param([[0, 0], [1, 0]], [[1, 1], [0, 2]]),
        **SIZES,
    ),
    LiteRow("NON_MAX_SUPPRESSION_V4", **SUPPRESSION, sizes=dict(a=(4, 9)), gives="int32 int32", types="float32"),
    LiteRow(
        "NON_MAX_SUPPRESSION_V5",
        **SUPPRESSION,
        sigma=Param(0.0, 0.5, constant=True),
        sizes=dict(a=(4, 9)),
        gives="int32 float32 int32",
        types="float32",
        refused={"soft suppression": lambda form: form.sigma > 0},
    ),
    LiteRow(
        "TFLite_Detection_PostProcess",
        encodings=(Data("1 12 4", -3, 3), Data("1 12 6", -3, 3)),
        scores=Data("1 12 c", values=lambda s, shape: s.rng.permutation(np.prod(shape)).reshape(shape) / 32),
        anchors=anchors,
        sizes=dict(c=(3, 4)),
        custom="map",
        options=dict(
            max_detections=(4, 20),
            max_classes_per_detection=lambda s: 1 if s.use_regular_nms else s.classes_each,
            detections_per_class=(100, 2),
            use_regular_nms=FLAGS,
            nms_score_threshold=(0.5, 0.0),
            nms_iou_threshold=(0.5, 0.2),
            num_classes=3,
            y_scale=10.0,
            x_scale=8.0,
            h_scale=5.0,
            w_scale=4.0,
        ),
        vary=dict(classes_each=(1, 2)),
        gives="float32 float32 float32 float32",
        types="float32",
        empty="",
    ),
    LiteRow(
        "Convolution2DTransposeBias",
        x=FINITE,
        kernel=(weights("k 2 3 c"), weights("k 4 4 c")),
        offset=bias("k"),
        custom="struct",
        options=dict(padding=(1, 2), stride_w=(2, 1, 3), stride_h=(2, 1)),
        **MEDIAPIPE,
    ),
    LiteRow(
        "MaxPoolingWithArgmax2D",
        x=FINITE,
        sizes=SIZES["sizes"],
        custom="struct",
        options=dict(
            padding=(1, 2), stride_w=(2, 1), stride_h=(2, 3), width=(2, 3), height=(2, 3), activation=(0, 1, 2, 3)
        ),
        gives="T T",
        **MEDIAPIPE,
    ),
    LiteRow(
        "MaxUnpooling2D",
        x=IMAGE,
        places=Data("n h w c", values=lambda s, shape: s.rng.integers(0, 4, shape) + 0.1),
        custom="struct",
        options=dict(padding=1, stride_w=(2, 3), stride_h=2, width=lambda s: s.stride_w, height=2, activation=0),
        **MEDIAPIPE,
    ),
    LiteRow(
        "Resampler",
        image=FINITE,
        warp=Data("n h w 2", -2, 7, without="tiny"),
        custom="map",
        **MEDIAPIPE,
    ),
    LiteRow(
        "TransformTensorBilinear",
        image=GENTLE,
        matrix=MATRIX,
        custom="map",
        options=dict(output_height=(3, 5), output_width=4),
        **MEDIAPIPE,
    ),
    LiteRow("TransformLandmarks", landmarks=(Data("1 a 2"), Data("1 a 3")), matrix=MATRIX, custom="map", **MEDIAPIPE),
    LiteRow(
        "Landmarks2TransformMatrix",
        landmarks=Data("1 9 3", without="special"),
        custom="map",
        options=dict(
            left_rotation_idx=1,
            right_rotation_idx=4,
            subset_idxs=([0, 1, 4, 8], [2, 3, 5, 6, 7]),
            output_height=16,
            output_width=(16, 8),
            scale_x=1.5,
            scale_y=(1.5, 2.0),
            target_rotation_radians=(0.0, 1.0),
        ),
        **MEDIAPIPE,
    ),
]
