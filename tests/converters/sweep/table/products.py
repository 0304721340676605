"""Products and biases"""

import numpy as np
import tensorflow as tf

from tests.converters.sweep.rows import Data, Row

EQUATIONS = (
    "ab,bc->ac", "abc,dc->abd", "abc,cde->abde", "aecd,abcd->acbe", "ab,ab->ab", "ab,ab->", "a,b->ba", ",ab->ba",
    "ab,cd->ad", "aA,Ab->ab", "aab,bc->ca", "aa->", "aba->ba", "abc->ca", "a->aa", "a...b->ba...ab", "...ab,bc->...ac",
    "...ab,...bc->...ac", "a...,a...->...", "ab,b->a", "a,a->", "a,abc->cb",
)  # fmt: skip


def operands(s, number):
    """The first operand's ellipsis has two axes, of which one is broadcast, and the second's has one."""
    term = s.equation.split("->")[0].split(",")[number].replace("A", "z").replace("...", ("x1", "y")[number])
    return " ".join(term)


def matrices(batch, letters, flag):
    return Data(lambda s: f"{batch} {letters[::-1] if getattr(s, flag) else letters}")


def regular(s, shape):
    """Far from singular, but with zeros where elimination without pivoting would divide."""
    size = shape[-1]
    return s.rng.permutation(np.eye(size) * size + np.triu(s.rng.uniform(-1, 1, shape), 1), axis=-2)


def mixed_product(x, y, signed, **adjoints):
    """Bytes of either kind give int32."""
    if x.dtype.size == 1:
        return tf.raw_ops.BatchMatMulV3(x=x, y=tf.cast(y, tf.int8 if signed else tf.uint8), Tout=tf.int32, **adjoints)
    return tf.raw_ops.BatchMatMulV3(x=x, y=y, Tout=x.dtype, **adjoints)


def channels(s):
    return s.shape.replace("n", "n c") if s.data_format == "NCHW" else f"{s.shape} c"


SHAPES = dict(shape=("n h w", "n w", "n d h w"))
BROADCAST = dict(
    x=tuple(matrices(batch, "m k", "adj_x") for batch in ("a b", "a 1", "")),
    y=tuple(matrices(batch, "k n", "adj_y") for batch in ("b", "1", "")),
)
SOLVED = dict(
    note="The matrices have a fixed size, of at most 64 rows. A singular one gives infinity or NaN, not an error."
)

ROWS = [
    Row("MatMul", a=matrices("", "m k", "transpose_a"), b=matrices("", "k n", "transpose_b")),
    Row("BatchMatMul", x=matrices("a b", "m k", "adj_x"), y=matrices("a b", "k n", "adj_y")),
    Row("BatchMatMulV2", **BROADCAST),
    Row(
        "BatchMatMulV3",
        call=mixed_product,
        types="float32 int32 int64 bfloat16 float64 int8 int16 uint8",
        signed=(True, False),
        adj_x=(False, True),
        adj_y=(False, True),
        **BROADCAST,
    ),
    Row(
        "Einsum",
        equation=tuple(text for text in EQUATIONS if "," in text),
        inputs=[Data(lambda s: operands(s, 0)), Data(lambda s: operands(s, 1))],
    ),
    Row(
        "Einsum",
        label="of one operand",
        equation=tuple(text for text in EQUATIONS if "," not in text),
        inputs=[Data(lambda s: operands(s, 0))],
    ),
    Row("MatrixDeterminant", input=(Data("a n n"), Data("n n"), Data("a b n n"))),
    Row("MatrixInverse", input=tuple(Data(shape, values=regular) for shape in ("a 3 3", "1 1", "a b 2 2")), **SOLVED),
    Row("MatrixSolve", matrix=Data("a 4 4", values=regular), rhs=Data("a 4 k", low=-9, high=9), **SOLVED),
    Row("Cross", a=Data("m n 3"), b=Data("m n 3")),
    Row("L2Loss", t=(Data("a b"), Data(""))),
    Row("BiasAdd", vary=SHAPES, value=Data(channels), bias=Data("c")),
    Row("BiasAdd", label="of a matrix", value=Data("n c"), bias=Data("c"), data_format="NHWC"),
    Row("BiasAddV1", value=(Data("n c"), Data("n h w c")), bias=Data("c")),
    Row("BiasAddGrad", vary=SHAPES, out_backprop=Data(channels)),
]
