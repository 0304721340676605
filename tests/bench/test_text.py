"""Language models: the loop that is timed, its check, and each runtime's cache."""

import json
from functools import partial

import numpy as np
import onnx
import pytest
from onnx import parser

import onnxcl
from onnxcl.bench import ours
from onnxcl.bench.agreement import relative_error
from onnxcl.bench.catalogue import check_source, members
from onnxcl.bench.contestant import Conditions, Unavailable
from onnxcl.bench.decoding import decoding
from onnxcl.bench.matrix.file import read_matrix
from onnxcl.bench.peers import onnxruntime_text
from onnxcl.bench.peers.onnxruntime import expected_outputs
from onnxcl.bench.peers.registry import PEERS
from onnxcl.bench.report.charts import charts
from onnxcl.bench.results import read_results
from onnxcl.bench.timing import interleave
from onnxcl.bench.workload import Workload, load_model, make_workload
from onnxcl.models import decoders

TINY = decoders.Sizes(layers=1, width=64, heads=4, kv_heads=2, head_size=16, hidden=64, vocabulary=50, positions=32)
# The smallest model with a plain export's ports. Its logits depend on every token so far, and on their positions.
PLAIN = """
<ir_version: 8, opset_import: ["": 17]>
plain (int64[b, n] input_ids, int64[b, n] position_ids, float[b, 1, p, 4] "past_key_values.0.key")
   => (float[b, n, 4] logits, float[b, 1, t, 4] "present.0.key")
   <float[4] rates = {1, 2, 3, 4}, int64[1] one = {1}, int64[1] two = {2}> {
    sums = Add(input_ids, position_ids)
    floats = Cast <to = 1> (sums)
    column = Unsqueeze(floats, two)
    angles = Mul(column, rates)
    x = Sin(angles)
    keys = Unsqueeze(x, one)
    "present.0.key" = Concat <axis = 2> ("past_key_values.0.key", keys)
    all = ReduceSum <keepdims = 0> ("present.0.key", two)
    logits = Add(x, all)
}"""


@pytest.fixture(autouse=True)
def tiny_decoders(monkeypatch):
    monkeypatch.setattr("onnxcl.bench.contest._TRIAL_SECONDS", 1e-9)
    monkeypatch.setitem(decoders.DECODERS, "tied", (TINY._replace(layers=2, has_bias=True), decoders.FLOAT32))
    monkeypatch.setitem(decoders.DECODERS, "half", (TINY, decoders.FLOAT16))
    monkeypatch.setitem(decoders.DECODERS, "packed", (TINY._replace(is_tied=False), decoders.Format(block_size=32)))


@pytest.fixture
def conditions():
    return Conditions(next(device for device in onnxcl.devices() if device.kind == "cpu"), "fp32", None)


def workload_of(source):
    return make_workload(source, load_model(source), None)


def after_calls(contestant):
    for _ in range(2):
        contestant.prepare()
        contestant.call()
    return contestant.outputs()


class Counting:
    """Answers each token with the next number."""

    def __init__(self):
        self.tokens = []

    def feed(self, tokens):
        self.tokens += tokens
        return (tokens[-1] + 1) % 50

    def logits(self):
        return np.zeros(50)

    def rewind(self, length):
        del self.tokens[length:]


def test_each_call_feeds_its_own_tokens_back_from_the_same_length():
    text, decoder = workload_of("token-5:tied").text, Counting()
    contestant = decoding("x", "abacus", "by hand", decoder, text)
    for _ in range(2):
        contestant.prepare()
        assert decoder.tokens == [*text.prompt, text.forced[0]]
        contestant.call()
        assert decoder.tokens[5:] == [(text.forced[0] + n) % 50 for n in range(1 + contestant.repeats)]
    assert len(decoder.tokens) == text.capacity


def test_a_preparation_is_not_timed():
    seconds = []
    call, prepare = partial(seconds.append, 1), partial(seconds.append, 100)
    timings = interleave({"x": call}, 1e-9, partial(sum, seconds), lambda: None, {"x": prepare})
    assert (timings["x"].median, seconds[:4]) == (1, [100, 1, 100, 1])


@pytest.mark.parametrize("peer", ["onnxruntime", "pytorch"])
@pytest.mark.parametrize(("source", "bound"), [("token-5:tied", 1e-5), ("prompt-5:tied", 1e-5), ("token-5:half", 1e-2)])
def test_a_peer_with_a_static_cache_agrees_with_a_growing_one(peer, source, bound, conditions):
    pytest.importorskip(PEERS[peer].library)
    workload = workload_of(source)
    [contestant] = PEERS[peer](workload, conditions)
    assert "static cache" in contestant.setup or "one buffer" in contestant.setup
    assert "failed" not in contestant.setup
    assert relative_error(after_calls(contestant), onnxruntime_text.expected_answer(workload, 1)) < bound


def test_each_of_pytorchs_attentions_is_right_and_so_is_its_reference_for_packed_weights(conditions):
    torch = pytest.importorskip("torch")
    from onnxcl.bench.peers.torch import text

    workload = workload_of("token-5:packed")
    expected = onnxruntime_text.expected_answer(workload, 1)
    assert relative_error(text.expected_answer(workload, conditions), expected) < 1e-5
    weights = text.Weights(workload.model, torch.device("cpu"), torch.float32, keeps=True)
    for attention in text.ATTENTIONS.values():
        contestant = decoding("x", "cpu", "", text.Decoder(weights, workload.text, attention), workload.text)
        assert relative_error(after_calls(contestant), expected) < 1e-5
    with pytest.raises(Unavailable, match="float weights"):
        text.enter(workload, conditions)


def test_a_token_reads_every_weight_but_the_tables():
    values, norms = 64 * (128 + 4 * 64 + 50), 3 * 64 * 4
    assert workload_of("token-5:packed").moved_bytes == values // 2 + values // 32 * 4 + norms
    assert workload_of("token-5:half").moved_bytes == values * 2 + norms // 2


def test_a_seeded_decoder_is_reported_beside_onnxruntime_and_a_copy(command, tmp_path):
    status, out, _ = command("token-5:packed --device cpu --seconds 1e-9 -o results.json")
    results = read_results(tmp_path / "results.json")
    [case] = results.cases
    assert (status, case.job, list(case.ratios)) == (0, "text", ["onnxruntime", "copy"])
    assert case.entries["onnxcl"].timing.calls % 16 == 0
    assert f"{case.ratios['copy']:.0%}" in out
    assert list(charts([results])) == ["ratios-text"]


def test_a_folders_plain_export_is_timed_and_a_wrong_cache_is_caught(command, tmp_path, monkeypatch):
    (tmp_path / "mine").mkdir()
    onnx.save(parser.parse_model(PLAIN), tmp_path / "mine/model.onnx")
    status, out, _ = command("token-3:mine prompt-3:mine/model.onnx --device cpu --seconds 1e-9 --json")
    assert status == 0
    assert all("each present" in case["entries"]["onnxruntime"]["setup"] for case in json.loads(out)["cases"])
    rewind = ours.Decoder.rewind
    monkeypatch.setattr(
        ours.Decoder, "rewind", lambda self, length: rewind(self, length + 1 if self._length > 3 else 3)
    )
    assert command("token-3:mine --device cpu --seconds 1e-9")[0] == 1


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("token-5:smollm2-135m", "Did you mean 'smollm2-135m-int4'?"),
        ("llama3-8b-int4", "'token-128:llama3-8b-int4'"),
        ("token-0:tied", "Say what to time"),
        ("token-5:tiny.onnx", "no language model"),
        ("token-5:.", "holds 2 ONNX files"),
        ("token-5:merged.onnx", "'use_cache_branch', which the benchmark cannot fill"),
        ("token-5:tied --batch 2", "Leave --batch out"),
        ("token-16:tied", "has 32 positions"),
        ("token-5:tied --mlperf Offline", "measures inference"),
        ("token-5:tied train:all --startup", "measures inference"),
        ("token-5:merged.onnx -o merged.onnx", "named twice"),
    ],
)
def test_a_case_that_cannot_run_says_why(command, line, advice):
    onnx.save(parser.parse_model(PLAIN.replace("plain (", "plain (bool[1] use_cache_branch, ")), "merged.onnx")
    status, out, err = command(f"{line} --device cpu")
    assert status == 2
    assert advice in out + err


def test_onnxruntime_is_timed_although_it_saturates_and_the_reference_is_exact(conditions):
    model = parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        full (float[1, 64] x) => (float[1, 64] y) <float one = {1}, uint8 zero = {0}, int8 none = {0}> {
            bytes = QuantizeLinear(x, one, zero)
            left = DequantizeLinear(bytes, one, zero)
            right = DequantizeLinear(weights, one, none)
            y = MatMul(left, right)
        }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.full((64, 64), 127, np.int8), "weights"))
    workload, product = Workload(model, {"x": np.full((1, 64), 255, np.float32)}), 64 * 255 * 127
    assert (expected_outputs(workload, 1)[0] == product).all()
    usual, *exact = PEERS["onnxruntime"](workload, conditions)
    saturates = bool((usual.call()[0] != product).any())
    assert ("saturate" in usual.setup, usual.outputs is None, len(exact)) == (saturates, saturates, int(saturates))


def test_a_matrix_finds_a_language_model_beside_its_file(tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "m.toml").write_text('models = ["token-8:mine", "suite:text-cpu", "suite:text-gpu"]')
    mine, *built_in = (cell.source for cell in read_matrix(tmp_path / "m.toml"))
    assert mine == f"token-8:{tmp_path / 'mine'}"
    assert built_in == [source for source, _ in members(["suite:text-cpu", "suite:text-gpu"], [None])]
    for source in built_in:
        check_source(source)


@pytest.mark.slow
@pytest.mark.parametrize(("case", "result"), [("token-5:tied", "second token"), ("prompt-5:exported", "first token")])
def test_a_decoder_starts_up_to_its_token(command, tmp_path, case, result):
    (tmp_path / "exported").mkdir()
    onnx.save(decoders.decoder(TINY), tmp_path / "exported/model.onnx")
    status, text, _ = command(f"{case} --startup -o found.json")
    [startup] = json.loads((tmp_path / "found.json").read_text())["startups"]
    assert status == 0
    assert startup["error"] < 1e-5
    assert startup["empty_cache_peak_bytes"] > startup["idle_driver_bytes"]
    assert f"{result}, empty cache" in text
    assert "peak memory, empty cache" in text
