import numpy as np
import pytest
from onnx.helper import make_node

import onnxcl
from tests.operators.packing import (
    Case,
    Fixed,
    assert_agree,
    assert_serve_other_sizes,
    normal,
    pack,
    run,
    run_reference,
)
from tests.support import assert_close, make_model, open_session, run_onnxruntime

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
DIRECTIONS = ["forward", "reverse", "bidirectional"]
slow = pytest.mark.slow


def layer(name, steps=5, batch=3, hidden=4, lengths=None, extras=True, direction="forward", layout=0, **attributes):
    directions, width = 1 + (direction == "bidirectional"), GATES[name] * hidden
    weights = [Fixed(normal(directions, width, size) / 2) for size in (6, hidden)]
    inputs = [normal(batch, steps, 6) if layout else normal(steps, batch, 6), *weights]
    if extras:
        state = (batch, directions, hidden) if layout else (directions, batch, hidden)
        inputs += [normal(directions, 2 * width), None if lengths is None else np.int32(lengths), normal(*state)]
        inputs += [normal(*state, seed=1), normal(directions, 3 * hidden)] if name == "LSTM" else []
    outputs = 3 if name == "LSTM" else 2
    return Case(
        name, *inputs, outputs=outputs, hidden_size=hidden, direction=direction, layout=layout or None, **attributes
    )


@pytest.mark.parametrize("name", [pytest.param("RNN", marks=slow), "GRU", "LSTM"])
def test_each_sequence_ends_at_its_own_length(name):
    assert_agree([layer(name, lengths=[2, 5, 0], direction="bidirectional")])


@slow
@pytest.mark.parametrize("seed", range(6))
def test_drawn_layers_agree_with_onnxruntime(seed):
    random, cases = np.random.default_rng(seed), []
    for name, switch in [("RNN", None), ("GRU", "linear_before_reset"), ("LSTM", "input_forget")]:
        steps, batch, hidden = (int(size) for size in random.integers(1, [9, 4, 20]))
        lengths = random.integers(1, steps + 1, batch) if random.random() < 0.5 else None
        attributes = {"clip": 0.7 if random.random() < 0.5 else None} | ({switch: seed % 2} if switch else {})
        cases.append(layer(name, steps, batch, hidden, lengths, seed != 5, DIRECTIONS[seed % 3], **attributes))
    assert_agree(cases, 14 if seed else 7)


@slow
@pytest.mark.parametrize("layout", [0, 1])
def test_both_layouts_agree_with_the_reference(layout):
    assert_agree([layer(name, direction="bidirectional", layout=layout) for name in GATES], oracle=run_reference)


@slow
def test_parameters_go_to_the_activations_that_take_them():
    both = {"direction": "bidirectional"}
    names = ["HardSigmoid", "Softsign", "ScaledTanh", "Sigmoid", "Elu", "Affine"]
    cases = [
        layer(
            "LSTM", activations=names, activation_alpha=[0.3, 0.9, 0.5, 0.4], activation_beta=[0.4, 0.7, 0.1], **both
        ),
        layer("GRU", activations=["Sigmoid", "Softplus", "HardSigmoid", "LeakyRelu"], **both),
        layer("RNN", activations=["ThresholdedRelu", "Relu"], activation_alpha=[0.2], **both),
    ]
    assert_agree(cases)


@slow
def test_new_sequence_lengths_build_nothing():
    session, built = open_session(pack([layer("LSTM", direction="bidirectional")], 21)[0]), []
    for steps in (20, 23, 21, 26):
        model, feed = pack([layer("LSTM", steps, direction="bidirectional")], 21)
        assert_close(session.run(None, feed), run_onnxruntime(model, feed))
        built.append(session.stats().kernels_built)
    assert built[1] == built[-1]


def test_one_graph_serves_other_lengths_and_batches():
    assert_serve_other_sizes(lambda n: [layer(name, n, n, lengths=range(n), direction="reverse") for name in GATES])


def test_an_empty_sequence_leaves_the_state_as_it_was():
    case = layer("GRU", steps=0, direction="bidirectional")
    assert_close(run(case), [normal(0, 2, 3, 4), case.inputs[5]])


@pytest.mark.slow
def test_a_length_beyond_the_sequence_is_reported():
    with pytest.raises(onnxcl.InputError, match="RNN"):
        run(layer("RNN", lengths=[1, 6, 1]))


@pytest.mark.parametrize("attributes", [{"activations": ["Gelu"]}, {"direction": "sideways"}])
def test_unknown_names_are_refused(attributes):
    with pytest.raises(onnxcl.ModelError):
        run(layer("RNN", **attributes))


@slow
def test_halves_are_rounded_only_at_the_end():
    case = layer("LSTM", steps=30)
    halves = [x if x is None else getattr(x, "value", x).astype(np.float16) for x in case.inputs]
    singles = [x if x is None else x.astype(np.float32) for x in halves]
    expected = run_onnxruntime(*pack([Case("LSTM", *singles, outputs=3, hidden_size=4)], 21))
    assert_close(run(Case("LSTM", *halves, outputs=3, hidden_size=4)), [np.float16(y) for y in expected], 2**-10)


@pytest.mark.parametrize("device", ["cpu", "pocl"])
@pytest.mark.parametrize("threads", [1, None])
def test_a_cpu_runs_all_iterations_of_a_short_loop_in_one_launch(device, threads):
    rng = np.random.default_rng(0)
    weights = {name: rng.standard_normal((1, 384, size), np.float32) / 10 for name, size in (("w", 8), ("r", 96))}
    feeds = [{"x": rng.standard_normal((steps, 2, 8), np.float32)} for steps in (300, 7, 500)]
    model = make_model([make_node("LSTM", ["x", "w", "r"], ["y"], hidden_size=96)], feeds[0], constants=weights)
    session = onnxcl.InferenceSession(model, device=device, threads=threads, fallback="error")
    for feed in feeds * 3:
        assert_close(session.run(None, feed), run_onnxruntime(model, feed))
        assert session.stats().launches < 10
