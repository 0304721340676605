import numpy as np

from tests.operators.microsoft.contrib_cases import (
    assert_agree,
    contrib,
    everywhere,
    ints,
    normal,
    steps,
)


def lstm(dtype, direction, per_column, *optional, **attributes):
    count = 2 if direction == "bidirectional" else 1
    shape = (count, 16) if per_column else (count,)
    zero = np.full(shape, 64 if dtype == np.uint8 else 0, dtype)
    scales = [x for seed in range(2) for x in ((1 + abs(normal(*shape, seed=seed))) / 200, zero)]
    weights = steps(dtype, count, 6, 16), steps(dtype, count, 4, 16)
    inputs = normal(5, 3, 6), *weights, *(optional or [None] * 5), *scales
    return contrib("DynamicQuantizeLSTM", *inputs, direction=direction, hidden_size=4, outputs=3, **attributes)


@everywhere
def test_the_lstm_rounds_its_activations_as_onnxruntime_does(run):
    optional = normal(2, 32), ints(5, 5, 5), normal(2, 3, 4), normal(2, 3, 4, seed=1), normal(2, 12)
    assert_agree(
        run,
        lstm(np.int8, "forward", False),
        lstm(np.uint8, "reverse", True, clip=0.8, input_forget=1),
        lstm(np.int8, "bidirectional", True, *optional),
        lstm(np.uint8, "forward", False, activations=["Sigmoid", "Relu", "Tanh"]),
    )


@everywhere
def test_sequences_of_several_lengths_agree_within_the_rounding(run):
    """Which texts share the hidden state's scale is up to the runtime: onnxruntime's choice follows its threads."""
    assert_agree(run, lstm(np.int8, "bidirectional", False, None, ints(5, 2, 3), None, None, None), tolerance=2 / 255)
