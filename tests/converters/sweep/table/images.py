"""Images and colours"""

import numpy as np
import tensorflow as tf

from tests.converters.sweep.rows import Data, Index, Param, Row

IMAGES = Data("n h w c")
FINITE = Data("n h w c", without="special")
SIZE = Param([4, 6], [1, 1], [13, 3], lambda s: [s.h, s.w])
RESIZED = dict(size=SIZE, sizes=dict(h=(1, 12), w=(1, 12), n=(1, 2), c=(1, 3)), empty="n")
COLOURS = tuple(Data(shape, without="special") for shape in ("n h w 3", "h w 3"))
NAN = "The colour of a pixel with NaN or infinity may differ."
SPREAD = "NaN and infinity may reach other neighbours, of no weight, than in TensorFlow."
KERNELS = ("lanczos3", "lanczos1", "lanczos5", "gaussian", "box", "triangle", "keyscubic", "mitchellcubic")


def boxes(s, shape):
    """Some are flipped, some reach outside, and some end on the image's edge."""
    corners = s.rng.uniform(-0.3, 1.3, shape)
    return {"ties": np.round(corners * 4) / 4, "large": corners.clip(0, 1)}.get(s.kind, corners)


def transforms(s, shape):
    change = s.rng.standard_normal(shape) * [0.5, 0.5, 4, 0.5, 0.5, 4, 0.05, 0.05]
    return np.array([1, 0, 0, 0, 1, 0, 0, 0]) + (np.round(change * 2) / 2 if s.kind == "ties" else change)


@tf.function(jit_compile=True, autograph=False)
def blocks_channels_first(x):
    """Only XLA has these on a CPU."""
    return tf.nn.space_to_depth(x, 2, data_format="NCHW"), tf.nn.depth_to_space(x, 2, data_format="NCHW")


WARP = dict(
    images=FINITE,
    transforms=(Data("n 8", values=transforms), Data("1 8", values=transforms)),
    output_shape=SIZE,
    interpolation=("BILINEAR", "NEAREST"),
    fill_mode=("CONSTANT", "REFLECT", "WRAP", "NEAREST"),
    empty="n",
    note=SPREAD,
)
MARGINS = Param([[0, 0], [0, 0]], [[1, 1], [0, 2]])
BLOCKS = dict(block_size=(2, 3), data_format="NHWC")

ROWS = [
    Row("ResizeBilinear ResizeBicubic", images=FINITE, **RESIZED, note=SPREAD),
    Row("ResizeNearestNeighbor ResizeArea", images=IMAGES, **RESIZED),
    Row(
        "ScaleAndTranslate",
        images=FINITE,
        **RESIZED,
        scale=Param(lambda s: s.size / [s.h, s.w], [0.7, 1.9]),
        translation=Param([0.0, 0.0], [1.3, -0.6]),
        kernel_type=KERNELS,
        note=SPREAD,
    ),
    Row(
        "CropAndResize",
        image=IMAGES,
        boxes=Data("b 4", values=boxes),
        box_ind=Index("b", "n"),
        crop_size=Param([4, 6], [1, 1], [7, 1]),
        extrapolation_value=(0.0, -1.5),
        empty="b",
    ),
    Row("ImageProjectiveTransformV2", **WARP),
    Row("ImageProjectiveTransformV3", **WARP, fill_value=Param(0.0, 2.5)),
    Row("RGBToHSV HSVToRGB", images=(*COLOURS, Data("3", without="special")), note=NAN),
    Row("AdjustHue", images=COLOURS, delta=Param(0.2, 0.0, -0.5, 1.0, -0.9), note=NAN),
    Row("AdjustSaturation", images=COLOURS, scale=Param(0.5, 0.0, 3.0, -1.0), note=NAN),
    Row("AdjustContrastv2", images=(IMAGES, Data("h w c"), Data("m n h w c")), contrast_factor=Param(2.0, 0.0, -0.5)),
    Row(
        "SpaceToDepth",
        input=Data("n y x c"),
        **BLOCKS,
        sizes=dict(y=lambda s: s.h * s.block_size, x=lambda s: s.w * s.block_size),
    ),
    Row("DepthToSpace", input=Data("n h w d"), **BLOCKS, sizes=dict(d=lambda s: s.c * s.block_size**2)),
    Row("SpaceToDepth DepthToSpace", label="channels first", call=blocks_channels_first, x=Data("n 8 4 6")),
    Row("SpaceToBatch", input=Data("n 4 6 c"), paddings=MARGINS, block_size=2),
    Row("BatchToSpace", input=Data("m h w c"), crops=MARGINS, block_size=2, sizes=dict(m=lambda s: 4 * s.n, h=(2, 4))),
    Row(
        "SpaceToBatchND",
        input=(Data("n 4 6 c"), Data("n 4 6"), Data("n 4 6 b c")),
        block_shape=Param([2, 2], [1, 2], [2, 1], [1, 1]),
        paddings=MARGINS,
    ),
    Row(
        "BatchToSpaceND",
        input=(Data("m h w c"), Data("m h w"), Data("m h w b c")),
        block_shape=Param([2, 3], [1, 2], [3, 1], [1, 1]),
        crops=MARGINS,
        sizes=dict(m=lambda s: 6 * s.n, h=(2, 4), w=(2, 4)),
    ),
]
