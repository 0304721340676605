"""Complex numbers and Fourier transforms"""

import numpy as np
import tensorflow as tf

from tests.converters.sweep.rows import Data, Index, Param, Row
from tests.converters.sweep.values import draw

COMPLEX = "complex64"
NOT_FINITE = "Where a part is NaN or infinite, the result's parts may be NaN and infinite in other places."
BRANCH_CUT = "Where a computed number is negative and real but for rounding, π and -π may change places."
z, finite = Data("a b"), Data("a b", without="special")


_MOVES = """GatherV2 Tile Pad Roll Pack Unpack Split StridedSlice Transpose Squeeze ReverseV2 ConcatV2 Reshape
Shape Size ZerosLike ExpandDims Identity"""
_PICKS = "GatherNd EnsureShape PadV2 MirrorPad SplitV StopGradient Fill Select Add BroadcastTo Slice"


def signal(count):
    axes = " ".join("uvw"[:count])
    return Data(f"a {axes}", without="special"), Data(axes, without="special"), Data(f"2 a {axes}", without="special")


def transforms(count, suffix):
    lengths = Param(*([*[3, 4][: count - 1], last] for last in (8, 7, 2, 1)))
    shared = {"sizes": dict.fromkeys("uvw", (1, 9)), "empty": "a", "note": NOT_FINITE}

    def public(name):
        return lambda x, length: getattr(tf.signal, f"{name}{suffix.lower()}")(x, length)

    return [
        Row(f"FFT{suffix} IFFT{suffix}", input=signal(count), types={"Tcomplex": COMPLEX}, **shared),
        Row(f"RFFT{suffix}", call=public("rfft"), x=signal(count), length=lengths, types="float32 float64", **shared),
        Row(f"IRFFT{suffix}", call=public("irfft"), x=signal(count), length=lengths, types=COMPLEX, **shared),
    ]


def on_complex(operations, call, **arguments):
    return Row(operations, call=call, label="complex", types=COMPLEX, **arguments)


def nonzero(s, shape):
    drawn = draw(s.rng, s.kind, shape, np.dtype(COMPLEX))
    return np.where(np.isfinite(drawn) & (drawn != 0), drawn, 1j)


def some_zeros(s, shape):
    return np.where(s.rng.random(shape) < 0.3, 0, nonzero(s, shape))


def moved(z, rows):
    z = tf.gather(tf.tile(tf.pad(z, [[1, 0], [0, 2]]), [2, 1]), rows)[::-1, None, 1:]
    z = tf.roll(tf.reverse(tf.transpose(tf.squeeze(z, 1)), [0]), 1, 0)
    z = tf.stack(tf.unstack(tf.stack(tf.split(tf.concat([z, -z], 0), 2))))
    measures = tf.raw_ops.Shape(input=z), tf.raw_ops.Size(input=z)  # tf.shape and tf.size fold fixed sizes
    return tf.reshape(z, [-1]), *measures, tf.raw_ops.ZerosLike(x=z), tf.expand_dims(tf.identity(z), 0)


def picked(z, rows):
    z = tf.ensure_shape(
        tf.pad(tf.pad(z, [[1, 1], [1, 1]], constant_values=1j), [[1, 0], [0, 1]], "REFLECT"), [None] * 2
    )
    first, rest = tf.split(tf.stop_gradient(z), [1, -1])
    filled = tf.fill(tf.shape(z), z[1, 1])
    chosen = tf.raw_ops.Select(condition=tf.math.real(z) > 0, x=z, y=filled)
    added = tf.raw_ops.Add(x=tf.broadcast_to(first, tf.shape(rest)), y=rest)
    return tf.gather_nd(z, rows[:, None]), tf.slice(z, [1, 0], [2, -1]), chosen, added


def filtered(x):
    frames = tf.signal.stft(x, 8, 4)
    return tf.signal.inverse_stft(frames * tf.cast(tf.abs(frames), tf.complex64), 8, 4)


def through_control_flow(z, turns):
    def step(turn, state):
        return turn + 1, tf.cond(turn > 0, lambda: state * z, lambda: tf.math.conj(state))

    return tf.while_loop(lambda turn, _: turn < turns, step, (0, z + 1j))[1]


def without_rank(x, rank):
    z = tf.signal.rfft(tf.reshape(x, tf.shape(x)[:rank]), [6])
    return z, tf.signal.irfft(z, [6]), tf.signal.ifft2d(z), tf.raw_ops.Rank(input=z)


ROWS = [
    *transforms(1, ""),
    *transforms(2, "2D"),
    *transforms(3, "3D"),
    Row("Complex", real=z, imag=(z, Data("b"), Data("")), types={"T": "float32", "Tout": COMPLEX}),
    Row("Real Imag", input=z, types={"T": COMPLEX, "Tout": "float32"}),
    Row("Angle", input=z, types={"T": COMPLEX, "Tout": "float32"}, note=BRANCH_CUT),
    Row("ComplexAbs", x=z, types={"T": COMPLEX, "Tout": "float32"}),
    Row("Conj", input=z, types=COMPLEX),
    Row(
        "Mul RealDiv Div",
        label="complex",
        x=finite,
        y=Data("b", 0.5, without="special"),
        types=COMPLEX,
        note=NOT_FINITE,
    ),
    Row("Square Sqrt Log Sign", label="complex", x=finite, types=COMPLEX, note=NOT_FINITE),
    Row("Reciprocal Inv", label="complex", x=Data("a b", values=nonzero), types=COMPLEX, note=NOT_FINITE),
    Row("DivNoNan", label="complex", x=finite, y=Data("b", values=some_zeros), types=COMPLEX, note=NOT_FINITE),
    Row("Pow", label="complex", x=Data("a b", values=some_zeros), y=Data("b", 0.5, 2), types=COMPLEX, note=NOT_FINITE),
    Row("OnesLike", label="complex", x=z, types=COMPLEX),
    Row("ConjugateTranspose", x=Data("a b c"), perm=Param([0, 2, 1], [2, 0, 1]), types=COMPLEX),
    on_complex("Equal NotEqual", lambda x, y: (x == y, x != y, x == tf.math.conj(x)), x=z, y=(z, Data(""))),
    on_complex(
        "StatelessWhile StatelessIf",
        through_control_flow,
        z=Data("a b", -9, 9),
        turns=Param(2, 0, 3),
        note="A TensorArray of complex numbers, as in `tf.map_fn`, is refused.",
    ),
    Row("Exp", label="complex", x=Data("a b", -80, 80, without="special"), types=COMPLEX, note=NOT_FINITE),
    on_complex("Cast", lambda z, to: tf.cast(z, to), z=z, to=("float32", "complex128", "float64")),
    on_complex("AddV2 Sub Neg AddN", lambda x, y: (x + y, x - y, -x, tf.add_n([x, x])), x=z, y=Data("b")),
    on_complex(
        "Sum Mean Cumsum", lambda z: (tf.reduce_sum(z, 0), tf.reduce_mean(z, 1), tf.cumsum(z)), z=finite, empty="a"
    ),
    on_complex("SelectV2", lambda x, y: tf.where(tf.math.real(x) > 0, x, y), x=z, y=z),
    on_complex(_MOVES, moved, z=z, rows=Index("c", 2)),
    on_complex(_PICKS, picked, z=z, rows=Index("c", 2), empty="c"),
    on_complex(
        "MatMul Einsum", lambda x, y: (x @ y, tf.einsum("ab,bc->ca", x, y)), x=finite, y=Data("b c", without="special")
    ),
    Row(
        "BatchMatMul BatchMatMulV2",
        label="complex",
        x=Data("a 3 3", without="special"),
        y=Data("a 3 3", without="special"),
        types=COMPLEX,
    ),
    Row(
        "RFFT IRFFT",
        call=filtered,
        label="short time",
        x=Data("a t", without="special huge"),
        sizes={"t": (8, 30)},
        empty="a",
    ),
    Row(
        "ComplexAbs RFFT RFFT2D",
        call=lambda x: (tf.abs(tf.signal.rfft(x)), tf.abs(tf.signal.rfft2d(x))),
        label="of a spectrum",
        x=(Data("a 3 10", without="special"), Data("4 9", without="special")),
        note="For speed, the magnitude of a transform in float32 overflows above 1e19, and may be 0 below 1e-19.",
    ),
    Row(
        "RFFT Angle",
        call=lambda x: tf.math.angle(tf.signal.rfft(x)[:, ::10]),
        label="of the real bins",
        x=Data("a 20", without="special ties"),  # a bin that cancels to 0 has no angle
    ),
    Row(
        "RFFT IRFFT IFFT2D Rank",
        call=without_rank,
        label="of an unknown rank",
        x=Data("a b 7", without="special"),
        rank=Param(3),
        empty="a",
    ),
]
