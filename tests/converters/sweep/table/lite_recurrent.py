"""TensorFlow Lite: recurrent layers"""

import numpy as np

from tests.converters.sweep.lite import LiteRow, Tensor, bias, random, state, weights
from tests.converters.sweep.rows import Data
from tests.converters.sweep.table.lite_math import FLAGS, FUSED

# With far larger values, the order of a sum would decide between a gate's two ends.
SEQUENCE = Data(lambda s: "t n i" if s.time_major else "n t i", -5, 5, without="tiny")
STEP = Data("n i", -5, 5, without="tiny")
SIZES = dict(sizes=dict(t=(1, 6), c=(3, 6), o=lambda s: 2 if getattr(s, "projection", "") else s.c), empty="")
ACTIVATIONS = ("TANH", "RELU", "RELU6", "RELU_N1_TO_1")
CLIPS = dict(fused_activation_function=ACTIVATIONS, cell_clip=(0.0, 10.0, 0.5), proj_clip=(0.0, 0.25))
FEATURES = dict(is_coupled=FLAGS, has_peepholes=FLAGS, projection=("", "weights", "weights and bias"))
FLOATS = "float32 hybrid"


def gates(draw, count=4, is_given=lambda s: True):
    """The input gate comes first, and a coupled layer has none."""
    return lambda s: [draw(s) if is_given(s) and (gate or not s.is_coupled) else None for gate in range(count)]


def direction(side=""):
    operands = dict(
        weights=gates(weights("c i")),
        recurrent=gates(weights("c o")),
        peepholes=gates(weights("c"), 3, lambda s: s.has_peepholes),
        biases=gates(bias("c")),
        projection_weights=lambda s: weights("o c")(s) if s.projection else None,
        projection_bias=lambda s: bias("o")(s) if "bias" in s.projection else None,
    )
    return {side + name: x for name, x in operands.items()}


def states(side=""):
    return {f"{side}output_state": state("n o", "qint8"), f"{side}cell_state": state("n c", "qint16", (-2, 2))}


def rnn(side=""):
    operands = dict(weights=weights("c i"), recurrent=weights("c c"), biases=bias("c"), state=state("n c", None))
    return {side + name: x for name, x in operands.items()}


def second_input(s):
    return [Tensor.of(random(s, "t n i" if s.time_major else "n t i"), "float32") if s.second else None]


def svdf_bias(s):
    """In steps of the state times those of the weights in time."""
    if s.T == "qint8":
        return Tensor((random(s, "3") * 2**27).astype(np.int32) // 64, 2**-21)
    return bias("3")(s)


LSTM = dict(
    **direction(),
    **states(),
    norms=gates(lambda s: Tensor.of(random(s, "c"), "float32"), is_given=lambda s: s.has_norms),
    **CLIPS,
    vary=FEATURES | dict(has_norms=FLAGS),
    **SIZES,
    types="float32",
)
PLAIN = dict(is_coupled=FLAGS, has_peepholes=[False], projection=[""], has_norms=[False])
TANH = dict(fused_activation_function="TANH")
BOTH_WAYS = dict(merge_outputs=FLAGS, time_major=FLAGS, gives=lambda s: "T" if s.merge_outputs else "T T")
SECOND = dict(second=("", "with weights", "for the backward direction"))

ROWS = [
    LiteRow("LSTM", x=STEP, **LSTM),
    LiteRow("UNIDIRECTIONAL_SEQUENCE_LSTM", x=SEQUENCE, **LSTM, time_major=FLAGS),
    LiteRow(
        "UNIDIRECTIONAL_SEQUENCE_LSTM",
        label="as Keras has it",
        x=SEQUENCE,
        **LSTM | TANH | dict(vary=PLAIN | dict(has_peepholes=FLAGS), types=FLOATS),
        time_major=FLAGS,
    ),
    LiteRow(
        "UNIDIRECTIONAL_SEQUENCE_LSTM",
        label="in integers",
        x=SEQUENCE,
        **LSTM | TANH | dict(vary=PLAIN, types="qint8"),
        time_major=FLAGS,
        span=(-1, 1),
        intermediates=[*[Tensor(np.zeros(0, np.float32))] * 4, Tensor.of([], "qint8", (-1, 1))],
        steps=2,
    ),
    LiteRow(
        "UNIDIRECTIONAL_SEQUENCE_LSTM",
        label="diagonal",
        x=SEQUENCE,
        **LSTM | dict(recurrent=gates(weights("c")), vary=PLAIN),
        time_major=FLAGS,
        diagonal_recurrent_tensors=True,
    ),
    LiteRow(
        "BIDIRECTIONAL_SEQUENCE_LSTM",
        x=SEQUENCE,
        **direction(),
        **direction("backward_"),
        **states(),
        **states("backward_"),
        other=second_input,
        other_weights=gates(weights("c i"), is_given=lambda s: s.second == "with weights"),
        backward_other_weights=gates(weights("c i"), is_given=lambda s: s.second == "with weights"),
        **CLIPS,
        **BOTH_WAYS,
        sizes=SIZES["sizes"] | dict(n=lambda s: 1 if s.merge_outputs and not s.time_major else 2),
        empty="",
        vary=FEATURES | SECOND,
        note="With merged outputs and the batch first, the interpreter reads beyond its state from the second row on.",
        types="float32",
    ),
    LiteRow("RNN", x=STEP, **rnn(), fused_activation_function=FUSED, **SIZES, types="float32"),
    LiteRow(
        "UNIDIRECTIONAL_SEQUENCE_RNN",
        x=SEQUENCE,
        **rnn(),
        fused_activation_function=FUSED[:5],
        time_major=FLAGS,
        table="SequenceRNN",
        **SIZES,
        types=FLOATS,
    ),
    LiteRow(
        "BIDIRECTIONAL_SEQUENCE_RNN",
        x=SEQUENCE,
        **rnn(),
        **rnn("backward_"),
        other=second_input,
        other_weights=lambda s: [weights("c i")(s) if s.second == "with weights" else None for _ in range(2)],
        fused_activation_function=FUSED[:5],
        **BOTH_WAYS,
        **SIZES,
        vary=SECOND,
        types="float32",
    ),
    LiteRow(
        "SVDF",
        x=STEP,
        feature_weights=weights("f i"),
        time_weights=lambda s: (
            Tensor.of(random(s, "f 4"), "qint16", (-64, 64)) if s.T == "qint8" else weights("f 4")(s)
        ),
        offset=(svdf_bias, None),
        memory=state("n m", "qint16", (-8, 8)),
        rank=(1, 2),
        fused_activation_function=("RELU", "NONE", *FUSED[2:5]),
        sizes=dict(f=lambda s: 3 * s.rank, m=lambda s: 4 * s.f),
        empty="",
        types="float32 hybrid qint8",
    ),
]
