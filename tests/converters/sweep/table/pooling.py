"""Pooling, patches and normalisation"""

import tensorflow as tf

from tests.converters.sweep.rows import Data, Param, Row
from tests.converters.sweep.table.convolutions import GAPS, SIZES, explicit_paddings, images, laid_out, per_axis


def in_space(*alternatives):
    return tuple([1, *space, 1] for space in alternatives)


COMMON = dict(sizes=SIZES, empty="n")
PLANE = dict(ksize=per_axis([2, 3], [3, 3], [1, 1]), strides=per_axis([2, 2], [1, 1], [3, 4]), **COMMON)
VOLUME = dict(ksize=per_axis([2, 2, 2], [3, 1, 2]), strides=per_axis([2, 2, 2], [1, 2, 3]), **COMMON)
LAST = dict(strides=in_space([1, 1], [2, 2], [3, 4]), **COMMON)
FORMATS = ("NHWC", "NCHW")
NAN = "TensorFlow's result for a window with NaN, or with only -inf, depends on its kernel."

ROWS = [
    Row("AvgPool", value=images("hw"), **PLANE),
    Row("AvgPool3D", input=images("dhw"), **VOLUME),
    Row(
        "AvgPool3D MaxPool3D",
        label="with gaps",
        call=lambda x, padding: [pool(x, 1, 4, padding) for pool in (tf.nn.avg_pool3d, tf.nn.max_pool3d)],
        x=Data("n 4 4 4 c", without="special"),
        padding=("VALID", "SAME"),
        empty="n",
        refused=GAPS,
    ),
    Row(
        "MaxPool",
        input=images("hw", without="special"),
        data_format=FORMATS,
        explicit_paddings=explicit_paddings,
        **PLANE | dict(ksize=per_axis([2, 3], [3, 3])),
        note=NAN,
    ),
    Row(
        "MaxPool",
        label="over channels",
        call=lambda x, size: tf.nn.max_pool2d(x, [1, 1, 1, size], [1, 1, 1, size], "VALID"),
        x=Data("n h w 6", without="special"),
        size=(2, 3),
        empty="n",
    ),
    Row(
        "MaxPoolV2",
        input=images("hw", without="special"),
        data_format=FORMATS,
        **PLANE | dict(ksize=Param(*PLANE["ksize"]), strides=Param(*PLANE["strides"])),
        note=NAN,
    ),
    Row("MaxPool3D", input=images("dhw", without="special"), **VOLUME, note=NAN),
    Row(
        "MaxPoolWithArgmax",
        input=Data("n h w c", without="special"),
        ksize=in_space([2, 2], [3, 2]),
        types=dict(Targmax="int64"),
        **LAST,
        note=NAN,
    ),
    Row(
        "SpaceToBatchND BatchToSpaceND",
        label="round a pool",
        call=lambda x, kind, rate: tf.nn.pool(x, [2, 3], kind, dilations=rate, padding="VALID"),
        x=Data("n h w c", without="special"),
        kind=("MAX", "AVG"),
        rate=([2, 2], [3, 1]),
        **COMMON,
    ),
    Row(
        "Dilation2D",
        input=Data("n h w c", without="special"),
        filter=Data("i j c", without="special"),
        rates=in_space([1, 1], [2, 3]),
        **LAST | dict(sizes=SIZES | dict(i=(1, 3), j=(1, 3))),
        note=NAN,
    ),
    Row(
        "ExtractImagePatches",
        images=Data("n h w c"),
        ksizes=in_space([2, 2], [3, 2], [1, 1]),
        rates=in_space([1, 1], [2, 3]),
        **LAST,
    ),
    Row(
        "ExtractVolumePatches",
        input=Data("n d h w c"),
        ksizes=in_space([2, 2, 2], [3, 1, 2]),
        strides=in_space([2, 2, 2], [1, 4, 3]),
        **COMMON,
    ),
    Row(
        "LRN",
        input=Data("n h w c", without="special huge"),
        depth_radius=(2, 0, 5),
        bias=(1.0, 2.5),
        alpha=(1e-4, 1.0, 0.0),
        beta=(0.75, 0.5, 1.0, 0.0),
        sizes=dict(c=(1, 9)),
        note="TensorFlow's running sum takes NaN, infinity and the rounding of huge values to further channels.",
        empty="n",
    ),
    Row(
        "FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3",
        x=Data(lambda s: laid_out(s, "n", "dhw"[5 - len(s.data_format) :], "c"), without="special"),
        scale=Data("c", without="special"),
        offset=Data("c"),
        mean=Data("c", without="special"),
        variance=Data("c", low=0, without="special"),
        epsilon=(1e-3, 0.5),
        exponential_avg_factor=(1.0, 0.25),
        result=lambda results, s: results[: 5 if s.is_training else 3],  # the rest is uninitialised memory
        sizes=dict(h=(2, 5)),
        empty="",
        note="Infinity may come out as NaN, and the statistics of an empty batch may be other than NaN.",
    ),
]
