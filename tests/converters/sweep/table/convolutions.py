"""Convolutions"""

import numpy as np
import tensorflow as tf

from tests.converters.sweep.rows import Data, Param, Row


def laid_out(s, batch, space, channels):
    """A list by axis, in the order of the case's data_format."""
    return [batch, *space, channels] if s.data_format.endswith("C") else [batch, channels, *space]


def images(space, channels="c", **options):
    return Data(lambda s: laid_out(s, "n", space, s.resolve(channels)), **options)


def per_axis(*alternatives):
    return tuple(lambda s, space=space: laid_out(s, 1, space, 1) for space in alternatives)


def explicit_paddings(s):
    return np.ravel(laid_out(s, [0, 0], [[1, 0], [1, 2]], [0, 0])).tolist() if s.padding == "EXPLICIT" else []


def positions(length, axis):
    """The size of a convolution's result, which is the transposed one's operand."""

    def size(s):
        place = axis + (1 if s.data_format.endswith("C") else 2)
        strides, dilations = s.resolve(s.strides), s.resolve(s.dilations)
        reach = (s.window[axis] - 1) * dilations[place] + 1
        padding = {"VALID": 0, "SAME": reach - 1, "EXPLICIT": 1 + 2 * axis}[s.padding]
        return (getattr(s, length) + padding - reach) // strides[place] + 1

    return size


def by_hand(x, kernel, paddings, crops, padding):
    blocks = tf.nn.conv2d(tf.space_to_batch(x, [2, 2], paddings), kernel, 1, padding)
    return tf.batch_to_space(blocks, [2, 2], crops)


def padded(x, kernel, margins, value, padding, rate):
    x = tf.pad(x, margins, constant_values=value)
    return x, tf.nn.convolution(x, kernel, padding=padding, dilations=rate), tf.nn.conv2d(x, kernel, 2, padding)


@tf.function(jit_compile=True, autograph=False)
def biased(x, kernel, bias, data_format, also):
    """Through XLA, since Grappler itself fuses a bias without regard to its format."""
    y = tf.nn.conv2d(x, kernel, 1, "SAME")
    result = tf.nn.bias_add(y, bias, data_format)
    return {"nothing": result, "the convolution": [y, result], "a second bias": tf.nn.bias_add(result, bias)}[also]


@tf.function(autograph=False)
def fused(x, kernel, bias, steps):
    """Python has no function for what only Grappler writes."""
    operands = [bias, bias, bias, tf.abs(bias)] if "FusedBatchNorm" in steps else [bias]
    value = tf.compat.v1.AttrValue
    attributes = {
        "fused_ops": value(list={"s": steps.encode().split()}),
        "strides": value(list={"i": [1] * 4}),
        "padding": value(s=b"SAME"),
        "epsilon": value(f=0.25),
        "leakyrelu_alpha": value(f=0.3),
        "T": value(type=x.dtype.as_datatype_enum),
        "TArgs": value(list={"type": [x.dtype.as_datatype_enum] * len(operands)}),
        "num_host_args": value(i=0),
        "num_args": value(i=len(operands)),
    }
    return x.graph.create_op("_FusedConv2D", [x, kernel, *operands], name="fused", attrs=attributes).outputs


SIZES = dict(d=(5, 7), h=(7, 12), w=(7, 12), n=(1, 3))
PLANE = dict(dilations=per_axis([1, 1], [2, 3]), explicit_paddings=explicit_paddings, sizes=SIZES, empty="n")
VOLUME = dict(strides=per_axis([1, 1, 1], [2, 1, 2]), dilations=per_axis([1, 1, 1], [2, 1, 2]), sizes=SIZES, empty="n")
INTEGERS = {"integers": lambda form: form.T == "int32"}
GROUPS = "Groups need a known number of channels; otherwise the run fails."
GAPS = {"SAME padding with a stride that exceeds the window by two or more": lambda form: form.padding == "SAME"}
FINITE = "Infinite weights give NaN beside the padding."
TRANSPOSED = dict(sizes=SIZES | dict(y=positions("h", 0), x=positions("w", 1)), vary=dict(window=[(3, 2), (1, 1)]))
DILATED = dict(padding=("SAME", "VALID"), sizes=SIZES, empty="n")


def weights(shape):
    return Data(shape, without="special")


ROWS = [
    Row(
        "Conv2D",
        input=images("hw", lambda s: 4 if s.is_grouped else "c"),
        filter=weights(lambda s: f"{s.window} {'2 6' if s.is_grouped else 'c k'}"),
        vary=dict(window=["3 3", "2 3", "1 1", "i j"], is_grouped=[False, True]),
        strides=per_axis([1, 1], [2, 2], [1, 4]),
        **PLANE | dict(sizes=SIZES | dict(i=(1, 3), j=(1, 3))),
        refused=INTEGERS,
        note=f"{GROUPS} {FINITE}",
    ),
    Row(
        "Conv3D",
        input=images("dhw", lambda s: 2 * s.groups),
        filter=(weights("3 2 3 2 4"), weights("1 1 1 2 2")),
        vary=dict(groups=[1, 2]),
        **VOLUME,
        note=GROUPS,
    ),
    Row(
        "Conv3D",
        label="with gaps",
        call=lambda x, kernel, padding: tf.nn.conv3d(x, kernel, [1, 4, 4, 4, 1], padding),
        x=Data("n 4 4 4 c"),
        kernel=weights("1 1 1 c k"),
        padding=("VALID", "SAME"),
        empty="n",
        refused=GAPS,
    ),
    Row(
        "DepthwiseConv2dNative",
        input=images("hw", 3, without="special"),  # channels-first goes through XLA, which spreads NaN
        filter=(weights("3 3 3 1"), weights("2 3 3 k"), weights("1 1 3 2")),
        strides=per_axis([1, 1], [2, 2], [3, 3]),
        **PLANE | dict(dilations=[1] * 4),
    ),
    Row(
        "Conv2DBackpropInput",
        input_sizes=Param(lambda s: laid_out(s, s.n, [s.h, s.w], 2), lambda s: [s.h, s.w]),
        filter=weights(lambda s: [*s.window, 2, "k"]),
        out_backprop=images("yx", "k", without="special"),
        strides=per_axis([1, 1], [2, 2], [1, 4]),
        **PLANE | TRANSPOSED,
        refused=INTEGERS,
    ),
    Row(
        "Conv2DBackpropInput",
        label="grouped",
        call=lambda x, kernel: tf.function(tf.nn.conv2d_transpose, jit_compile=True, autograph=False)(
            x, kernel, [tf.shape(x)[0], 8, 6, 4], 2
        ),
        x=Data("n 4 3 6", without="special"),
        kernel=weights("3 3 2 6"),
        empty="",
    ),
    Row(
        "DepthwiseConv2dNativeBackpropInput",
        input_sizes=Param(lambda s: laid_out(s, s.n, [s.h, s.w], 3)),
        filter=weights(lambda s: [*s.window, 3, 2]),
        out_backprop=images("yx", 6, without="special"),
        strides=per_axis([1, 1], [2, 2]),
        **PLANE | TRANSPOSED | dict(dilations=([1] * 4,)),
    ),
    Row(
        "Conv3DBackpropInputV2",
        input_sizes=Param(lambda s: laid_out(s, s.n, [s.d, s.h, s.w], 2)),
        filter=weights(lambda s: [*s.window, 2, "k"]),
        out_backprop=images("zyx", "k", without="special"),
        vary=dict(window=[(3, 2, 3), (1, 1, 1)]),
        **VOLUME | dict(sizes=SIZES | dict(z=positions("d", 0), y=positions("h", 1), x=positions("w", 2))),
    ),
    *(
        Row(
            f"{operation} SpaceToBatchND BatchToSpaceND",
            label=f"dilated {label}",
            call=lambda x, kernel, rate, padding: tf.nn.convolution(x, kernel, padding=padding, dilations=rate),
            x=Data(shape),
            kernel=tuple(map(weights, kernels)),
            rate=rates,
            **DILATED,
        )
        for operation, label, shape, kernels, rates in [
            ("Conv2D", "1-D", "n w 2", ["3 2 3", "2 2 3"], (2, 3)),
            ("Conv2D", "2-D", "n h w 2", ["3 3 2 3", "2 3 1 4"], (2, [3, 1])),
            ("Conv2D", "with more batch axes", "n m h w 2", ["3 2 2 3"], (2, [1, 3])),
            ("Conv3D", "3-D", "n d h w 2", ["3 2 3 2 3"], (2, [1, 3, 2])),
        ]
    ),
    Row(
        "DepthwiseConv2dNative SpaceToBatchND Conv2D",
        label="dilated and separable",
        call=lambda x, first, second, rate, padding: tf.nn.separable_conv2d(
            x, first, second, [1] * 4, padding, dilations=rate
        ),
        x=Data("n h w 3"),
        first=(weights("3 3 3 2"), weights("2 3 3 2")),
        second=weights("1 1 6 k"),
        rate=([2, 2], [1, 3]),
        **DILATED | dict(padding=("SAME", "VALID", [[0, 0], [3, 0], [0, 1], [0, 0]])),
    ),
    Row(
        "Conv2D SpaceToBatchND BatchToSpaceND",
        label="between blocks",
        call=by_hand,
        x=Data("n 8 6 c"),
        kernel=weights("3 2 c k"),
        paddings=Param([[2, 2], [1, 1]], [[0, 0], [0, 2]], [[3, 1], [0, 0]]),
        crops=Param([[0, 0], [0, 0]], [[0, 1], [0, 2]], [[1, 0], [1, 1]]),
        padding=("VALID", "SAME"),
        empty="n",
    ),
    Row(
        "Conv2D",
        label="after a pad",
        call=padded,
        x=Data("n h w 2", without="huge"),  # beside the pad's scale, their rounding would count as an error
        kernel=weights("3 2 2 3"),
        margins=([[0, 0], [1, 2], [0, 1], [0, 0]], [[1, 0], [1, 1], [1, 1], [0, 0]]),
        value=(0, 1.5),
        rate=(1, 2),
        **DILATED | dict(padding=("VALID", "SAME", [[0, 0], [2, 0], [1, 1], [0, 0]])),
    ),
    Row(
        "Conv2D BiasAdd",
        label="before a bias",
        call=biased,
        x=Data("n 3 w c"),
        kernel=weights("2 2 c 3"),
        bias=Data("3"),
        data_format=("NHWC", "NCHW"),
        also=("nothing", "the convolution", "a second bias"),
        empty="n",
    ),
    Row(
        "_FusedConv2D",
        call=fused,
        x=Data("n h w 2", without="special"),
        kernel=weights("2 2 2 3"),
        bias=weights("3"),
        steps=("BiasAdd", "BiasAdd Relu6", "BiasAdd LeakyRelu", "FusedBatchNorm Relu"),
        empty="n",
    ),
]
