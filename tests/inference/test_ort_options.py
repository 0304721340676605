"""What a program tells onnxruntime besides the model. Each result is asked of onnxruntime's own session too."""

import copy
import gc
import queue
import subprocess
import sys

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
from onnxruntime import OrtValue, RunOptions, SessionOptions

import onnxcl

ORIGINAL = onnxruntime.InferenceSession
X = {"x": np.float32([[1, 2]])}
ADD = "g(float[N, 2] x) => (float[N, 2] y) <float[2] w = {10, 20}> {y = Add(x, w)}"
OVERRIDABLE = "g(float[N, 2] x, float[2] w) => (float[N, 2] y) <float[2] w = {10, 20}> {y = Add(x, w)}"
TWO_WEIGHTS = "g(float[N, 2] x) => (float[N, 2] y) {s = Add(x, w) y = Mul(s, v)}"


def model_of(text, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.float32(x), name) for name, x in weights.items())
    return model.SerializeToString()


def value_of(*numbers):
    return OrtValue.ortvalue_from_numpy(np.float32(numbers))


def sharing(**values):
    options = SessionOptions()
    for name, value in values.items():
        options.add_initializer(name, value)
    return options


def configured(key, value):
    options = SessionOptions()
    options.add_session_config_entry(key, value)
    return options


def result(session, *run_options):
    return session.run(None, X, *run_options)[0].tolist()


def patched(*arguments, fallback="error"):
    onnxcl.patch_onnxruntime(fallback=fallback)
    return onnxruntime.InferenceSession(*arguments)


def own(*arguments):
    return onnxcl.InferenceSession(*arguments, fallback="error")


every_session = pytest.mark.parametrize("opened", [ORIGINAL, patched, own])
theirs_and_patched = pytest.mark.parametrize("opened", [ORIGINAL, patched])


@pytest.fixture(autouse=True)
def restored(monkeypatch):
    monkeypatch.setattr(onnxruntime, "InferenceSession", ORIGINAL)


@every_session
@pytest.mark.parametrize(
    "text",
    [
        ADD,
        OVERRIDABLE,
        "g(float[N, 2] x) => (float[N, 2] y) {w = Constant<value = float[2] {10, 20}>() y = Add(x, w)}",
        """g(float[N, 2] x) => (float[N, 2] y) {
            total = ReduceSum(x)
            is_set = Cast<to = 9>(total)
            y = If(is_set) <
                then_branch = a() => (float[N, 2] p) <float[2] w = {10, 20}> {p = Add(x, w)},
                else_branch = b() => (float[N, 2] q) {q = Neg(x)}
            >
        }""",
    ],
    ids=["initializer", "input", "constant", "subgraph"],
)
def test_an_added_initializer_replaces_the_models(opened, text, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(model_of(text))
    values = {"w": value_of(5, 6), "of_another_model": value_of(7)}
    assert result(opened(path, SessionOptions())) == [[11, 22]]
    session = opened(path, sharing(**values))
    assert result(session) == [[6, 8]] and [x.name for x in session.get_inputs()] == ["x"]
    assert result(opened(path)) == [[11, 22]]


@every_session
def test_an_added_initializer_counts_in_folded_constants(opened):
    value = value_of(5, 6)
    options = sharing(w=value)
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL  # or it folds the model's
    model = model_of("g(float[N, 2] x) => (float[N, 2] y) {minus = Neg(w) y = Add(x, minus)}", w=[10, 20])
    assert result(opened(model, options)) == [[-4, -4]]


@every_session
def test_an_added_initializer_shares_its_memory_with_the_program(opened):
    value = value_of(5, 6)
    session = opened(model_of(ADD), sharing(w=value))
    assert result(session) == [[6, 8]]
    value.update_inplace(np.float32([7, 8]))
    assert result(session) == [[8, 10]]


@every_session
def test_a_feed_wins_over_an_added_initializer(opened):
    value = value_of(5, 6)
    session = opened(model_of(OVERRIDABLE), sharing(w=value))
    value.update_inplace(np.float32([7, 8]))
    assert session.run(None, X | {"w": np.float32([1, 1])})[0].tolist() == [[2, 3]]


@theirs_and_patched
@pytest.mark.parametrize(("text", "names"), [(ADD, []), (OVERRIDABLE, ["w"])])
def test_an_added_initializer_does_not_become_overridable(opened, text, names):
    value = value_of(5, 6)
    assert [x.name for x in opened(model_of(text), sharing(w=value)).get_overridable_initializers()] == names


def test_a_program_may_drop_its_initializer_once_the_session_is_open():
    value = value_of(5, 6)
    session = patched(model_of(ADD), sharing(w=value))
    del value
    gc.collect()
    successors = [value_of(0, 0) for _ in range(100)]
    assert result(session) == [[6, 8]] and successors


def test_added_weights_are_in_a_copy_a_saved_file_and_a_stream(tmp_path):
    value = value_of(5, 6)
    session = patched(model_of(ADD), sharing(w=value))
    assert result(session) == [[6, 8]]
    session.save(tmp_path / "first.onnxcl")
    assert result(own(tmp_path / "first.onnxcl")) == [[6, 8]]
    value.update_inplace(np.float32([7, 8]))
    session.save(tmp_path / "second.onnxcl")
    assert result(own(tmp_path / "second.onnxcl")) == result(copy.deepcopy(session)) == [[8, 10]]
    assert [y.tolist() for (y,) in session.stream([X])] == [[[8, 10]]]


@pytest.fixture
def external(tmp_path):
    """A model whose weights `w` and `v` are in files of those names."""
    model = onnx.load_from_string(model_of(TWO_WEIGHTS, w=[10, 20], v=[2, 3]))
    (tmp_path / "model").mkdir()
    path = tmp_path / "model" / "model.onnx"
    onnx.save(model, path, save_as_external_data=True, all_tensors_to_one_file=False, size_threshold=0)
    return path


@every_session
@pytest.mark.parametrize("has_file", [True, False])
def test_an_external_initializer_stands_for_its_file(opened, external, has_file):
    if not has_file:
        (external.parent / "w").unlink()
    options, value = SessionOptions(), value_of(5, 6)
    options.add_external_initializers(["w"], [value])
    assert result(opened(external, options)) == [[12, 24]]


@every_session
def test_files_in_memory_serve_a_model_in_bytes(opened, external):
    options, files = SessionOptions(), [np.float32([5, 6]).tobytes(), np.float32([1, -1]).tobytes()]
    options.add_external_initializers_from_files_in_memory(["w", "v"], files, [8, 8])
    assert result(opened(external.read_bytes(), options)) == [[6, -8]]


@every_session
@pytest.mark.parametrize("as_bytes", [True, False])
def test_a_config_entry_names_the_folder_of_the_weights(opened, external, as_bytes, tmp_path):
    for name in "wv":
        np.float32([3, 4]).tofile(tmp_path / name)
    options = configured("session.model_external_initializers_file_folder_path", str(tmp_path))
    assert result(opened(external.read_bytes() if as_bytes else external, options)) == [[12, 24]]


@pytest.mark.parametrize("route", ["parent", "absolute", "link"])
def test_options_do_not_let_a_model_read_outside_its_folder(external, tmp_path, route):
    outside = (external.parent / "v").rename(tmp_path / "v")
    (external.parent / "link").symlink_to(outside)
    model = onnx.load(external, load_external_data=False)
    model.graph.initializer[1].external_data[0].value = {"parent": "../v", "absolute": str(outside)}.get(route, route)
    external.write_bytes(model.SerializeToString())
    options, value = SessionOptions(), value_of(5, 6)
    options.add_external_initializers(["w"], [value])
    with pytest.raises(onnxcl.Error, match=r"(?i)external data"):
        own(external, options)


@every_session
def test_free_sizes_can_be_fixed(opened):
    model = onnx.load_from_string(model_of("g(float[N, M] x) => (float[N, M] y) {y = Neg(x)}"))
    model.graph.input[0].type.tensor_type.shape.dim[1].denotation = "DATA_CHANNEL"
    options = SessionOptions()
    options.add_free_dimension_override_by_name("N", 1)
    options.add_free_dimension_override_by_denotation("DATA_CHANNEL", 2)
    session = opened(model.SerializeToString(), options)
    assert session.get_inputs()[0].shape == session.get_outputs()[0].shape == [1, 2]
    assert result(session) == [[-1, -2]]


def test_options_that_only_steer_onnxruntime_leave_the_model_on_the_device(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = configured("session.intra_op.allow_spinning", "0")
    options.enable_profiling, options.enable_cpu_mem_arena, options.intra_op_num_threads = True, False, 2
    options.execution_mode = onnxruntime.ExecutionMode.ORT_PARALLEL
    options.add_provider("CPUExecutionProvider", {})
    run_options = RunOptions()
    run_options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    assert result(patched(model_of(OVERRIDABLE), options), run_options) == [[11, 22]]
    assert options.enable_profiling and options.intra_op_num_threads == 2 and not list(tmp_path.iterdir())


def test_a_config_entry_that_only_onnxruntime_can_follow_hands_the_model_over(tmp_path):
    writing = SessionOptions()
    writing.optimized_model_filepath, writing.log_severity_level = str(tmp_path / "model.ort"), 3
    ORIGINAL(model_of(ADD), writing)
    path = (tmp_path / "model.ort").rename(tmp_path / "model.bin")
    options = configured("session.load_model_format", "ORT")
    with pytest.warns(onnxcl.FallbackWarning, match="load_model_format"):
        assert result(patched(path, options, fallback="warn")) == [[11, 22]]
    with pytest.raises(onnxcl.UnsupportedError, match="load_model_format"):
        own(path, options)


def test_a_cached_start_with_options_does_without_onnx(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(model_of(OVERRIDABLE))
    result(patched(path, SessionOptions()), RunOptions())
    script = """if True:
        import sys, onnxcl, onnxruntime as ort
        onnxcl.patch_onnxruntime(fallback="error")
        (y,) = ort.InferenceSession(sys.argv[1], ort.SessionOptions()).run(None, {"x": [[1, 2]]}, ort.RunOptions())
        print(y.tolist(), "onnx" in sys.modules)
    """
    assert subprocess.check_output([sys.executable, "-c", script, path], text=True) == "[[11.0, 22.0]] False\n"


@theirs_and_patched
def test_loading_can_be_cancelled(opened):
    options = SessionOptions()
    options.set_load_cancellation_flag(True)
    with pytest.raises(Exception, match=r"(?i)cancel"):
        opened(model_of(ADD), options)


def test_a_model_that_is_handed_over_later_keeps_its_added_weights():
    options, value, later = configured("session.record_ep_graph_assignment_info", "1"), value_of(5, 6), value_of(0, 0)
    options.add_initializer("w", value)
    session = patched(model_of(TWO_WEIGHTS, w=[10, 20], v=[1, 1]), options, fallback="warn")
    options.add_initializer("v", later)
    with pytest.warns(onnxcl.FallbackWarning, match="get_provider_graph_assignment_info"):
        assert session.get_provider_graph_assignment_info()[0].ep_name == "CPUExecutionProvider"
    assert result(session) == [[6, 8]]
    value.update_inplace(np.float32([7, 8]))
    assert result(session) == [[8, 10]]


def test_other_things_are_not_taken_for_options():
    with pytest.raises(onnxcl.InputError, match="SessionOptions or None, not list"):
        own(model_of(ADD), ["CPUExecutionProvider"])
    with pytest.raises(onnxcl.InputError, match="RunOptions or None, not dict"):
        result(own(model_of(ADD)), {})


# As onnxruntime's tools export it: the branch has rank 0 until an adapter fills it.
LORA = model_of(
    """g(float[N, 2] x, float[2, R] a, float[R, 2] b) => (float[N, 2] y) {
        low = MatMul(x, a)
        change = MatMul(low, b)
        y = Add(x, change)
    }""",
    a=np.zeros((2, 0)),
    b=np.zeros((0, 2)),
)


@pytest.fixture
def adapted(tmp_path):
    """Makes RunOptions with an adapter for each dict of weights. They do not keep their adapters alive."""
    adapters = []

    def run_options(*weights):
        options = RunOptions()
        for arrays in weights:
            form, path = onnxruntime.AdapterFormat(), str(tmp_path / f"{len(adapters)}.onnx_adapter")
            values = {name: value_of(*rows) for name, rows in arrays.items()}
            form.set_parameters(values)
            form.export_adapter(path)
            adapters.append(onnxruntime.LoraAdapter())
            adapters[-1].Load(path)
            options.add_active_adapter(adapters[-1])
        return options

    yield run_options


@every_session
def test_each_run_uses_its_own_adapters(opened, adapted):
    session = opened(LORA)
    assert result(session, adapted({"a": [[1], [1]], "b": [[10, 20]]})) == [[31, 62]]
    assert result(session, adapted({"a": [[1, 0], [0, 1]]}, {"b": [[0, 1], [1, 0]]})) == [[3, 3]]
    assert result(session, RunOptions()) == result(session) == [[1, 2]]


@theirs_and_patched
def test_adapters_count_with_ort_values(opened, adapted):
    (y,) = opened(model_of(OVERRIDABLE)).run_with_ort_values(None, {"x": value_of([1, 2])}, adapted({"w": [5, 6]}))
    assert y.numpy().tolist() == [[6, 8]]


@every_session
def test_an_adapter_wins_over_the_feed(opened, adapted):
    feed = X | {"w": np.float32([1, 1])}
    assert opened(model_of(OVERRIDABLE)).run(None, feed, adapted({"w": [5, 6]}))[0].tolist() == [[6, 8]]


@every_session
@pytest.mark.parametrize("text", [ADD, OVERRIDABLE])
def test_an_adapter_for_another_model_is_refused(opened, adapted, text):
    with pytest.raises(Exception, match="stranger"):
        result(opened(model_of(text)), adapted({"stranger": [5, 6]}))


def test_bindings_and_asynchronous_runs_treat_adapters_as_onnxruntime_does(adapted):
    def results(session):
        binding, calls = session.io_binding(), queue.Queue()
        binding.bind_cpu_input("x", X["x"])
        binding.bind_output("y")
        session.run_with_iobinding(binding, run_options)
        session.run_async(None, X, lambda outputs, *_: calls.put(outputs[0].tolist()), None, run_options)
        return binding.copy_outputs_to_cpu()[0].tolist(), calls.get(timeout=60)

    options, run_options = SessionOptions(), adapted({"w": [5, 6]})
    options.intra_op_num_threads = 2  # or onnxruntime has no thread to run on
    theirs = ORIGINAL(model_of(OVERRIDABLE), options)
    with pytest.warns(UserWarning, match="adapters count only"):
        assert results(patched(model_of(OVERRIDABLE), options)) == results(theirs)


def test_the_backend_takes_both_kinds_of_options(adapted):
    from onnxcl import backend

    value = value_of(5, 6)
    prepared = backend.prepare(onnx.load_from_string(model_of(OVERRIDABLE)), sess_options=sharing(w=value))
    assert prepared.run(X).y.tolist() == [[6, 8]]
    assert prepared.run(X, run_options=adapted({"w": [7, 8]})).y.tolist() == [[8, 10]]


NOISE = "g(float[N, 2] x) => (float[64] y) {y = RandomNormal<shape = [64]>()}"
DROPOUT = """g(float[N, 2] x) => (float[64, 2] y) <int64[2] shape = {64, 2}, float half = {0.5}, bool on = {1}> {
    rows = Expand(x, shape)
    y = Dropout(rows, half, on)
}"""


@theirs_and_patched
@pytest.mark.parametrize("text", [NOISE, DROPOUT], ids=["noise", "dropout"])
def test_a_seed_repeats_a_new_sessions_numbers(opened, text):
    def draws(seed):
        onnxruntime.set_seed(seed)
        session = opened(model_of(text))
        return result(session), result(session)

    first, second = draws(1)
    assert draws(1) == (first, second) and first != second and draws(2)[0] != first


@theirs_and_patched
@pytest.mark.parametrize(("text", "restarts"), [(NOISE, False), (DROPOUT, True)], ids=["noise", "dropout"])
def test_a_seed_restarts_only_dropout_in_an_open_session(opened, text, restarts):
    session = opened(model_of(text))
    onnxruntime.set_seed(1)
    first = result(session)
    onnxruntime.set_seed(1)
    assert (result(session) == first) == restarts


def test_a_seed_holds_where_the_device_cannot_draw(monkeypatch):
    def refuse(*arguments):
        raise onnxcl.UnsupportedError("it draws too many")

    monkeypatch.setattr("onnxcl.operators.randomness.random_bits", refuse)
    model = model_of(NOISE.replace("64", "8"))
    onnxruntime.set_seed(1)
    with pytest.warns(onnxcl.FallbackWarning, match="set_seed"):
        assert result(patched(model, fallback="warn")) == result(ORIGINAL(model))
