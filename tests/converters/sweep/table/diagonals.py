"""Diagonals of matrices"""

import numpy as np
import tensorflow as tf

from tests.converters.sweep.rows import Data, Param, Row

MATRICES = (Data("n a b"), Data("a b"))
SIZES = dict(a=(3, 5), b=(3, 5))
K = Param(0, 1, -2, [1], [-1, 1], [1, 2], [-2, -1], [0, 0])
SIZE = Param(-1, 6, 7)


def packed(s):
    return tf.linalg.diag_part(s.input, k=s.drawn.get("k", 0)).shape


ROWS = [
    Row("MatrixBandPart", input=MATRICES, num_lower=Param(-1, 0, 1), num_upper=Param(0, -1, 2)),
    Row("MatrixDiag Diag", diagonal=(Data("a"), Data("a b"))),
    Row(
        "MatrixDiagV2 MatrixDiagV3",
        k=K,
        diagonal=Data(lambda s: ["n", *[np.ptp(s.k) + 1] * bool(np.ptp(s.k)), "a"]),
        num_rows=SIZE,
        num_cols=SIZE,
        padding_value=Data(""),
        sizes=dict(a=(2, 4)),
    ),
    Row("MatrixDiagPart", input=MATRICES),
    Row("DiagPart", input=(Data("a a"), Data("a b a b"))),
    Row("MatrixDiagPartV2 MatrixDiagPartV3", input=MATRICES, k=K, padding_value=Data(""), sizes=SIZES),
    Row("MatrixSetDiag", input=MATRICES, diagonal=Data(packed)),
    Row("MatrixSetDiagV2 MatrixSetDiagV3", input=MATRICES, k=Param(0, 1, -2, [1]), diagonal=Data(packed), sizes=SIZES),
    Row(
        "MatrixSetDiagV2 MatrixSetDiagV3",
        label="of a band",
        input=(
            Data("2 3 5"),
            Data("4 3"),
        ),  # TensorFlow cannot trace a band with open sizes, or one that is not constant
        k=Param([-1, 1], [1, 2], [-2, -1], [0, 0], constant=True),
        diagonal=Data(packed),
        types="float32 int64 bool",
    ),
    Row(
        "MatrixDiagV3 MatrixSetDiagV3",
        label="for an identity",
        call=lambda x, batch: (tf.eye(tf.shape(x)[0], batch_shape=batch), tf.eye(*tf.unstack(tf.shape(x)), batch)),
        x=Data("a b"),
        batch=(None, [2]),
    ),
]
