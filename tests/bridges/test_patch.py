"""Each behaviour is asked of onnxruntime's own session too, wherever that has it."""

import copy
import pickle
import queue

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.helper import make_node
from onnxruntime import IOBinding, OrtValue
from onnxruntime.capi._pybind_state import OrtValueVector

import onnxcl
from onnxcl.bridges.onnxruntime import patch
from tests.support import make_model

X = np.float32([[-1, 2, 3]])
Y = [[0, 2, 3]]
ORIGINAL = onnxruntime.InferenceSession
CPU = ["CPUExecutionProvider"]


@pytest.fixture(autouse=True)
def restored(monkeypatch):
    monkeypatch.setattr(onnxruntime, "InferenceSession", ORIGINAL)


@pytest.fixture
def path(tmp_path):
    nodes = [make_node("Relu", ["x"], ["y"]), make_node("Neg", ["x"], ["z"])]
    onnx.save(make_model(nodes, {"x": X}, ("y", "z")), tmp_path / "relu.onnx")
    return str(tmp_path / "relu.onnx")


@pytest.fixture(params=["onnxruntime", "patched", "left out"])
def session(request, path):
    if request.param != "onnxruntime":
        onnxcl.patch_onnxruntime(only="*.onnx" if request.param == "patched" else "other*", fallback="error")
    return onnxruntime.InferenceSession(path_or_bytes=path, providers=CPU, enable_fallback=0)


def is_on_device(session):
    session.run(None, {"x": X})
    return session._original is None and session.stats().launches > 0


def test_only_the_session_class_is_replaced(path):
    before = dict(vars(onnxruntime))
    onnxcl.patch_onnxruntime()
    assert [name for name, value in vars(onnxruntime).items() if before.get(name) is not value] == ["InferenceSession"]
    session = onnxruntime.InferenceSession(path, providers=["CUDAExecutionProvider"])
    assert is_on_device(session) and session.device is onnxcl.devices()[0]


def test_an_unknown_option_is_refused_at_once():
    with pytest.raises(onnxcl.InputError, match=r"'devise'.*device"):
        onnxcl.patch_onnxruntime(devise="gpu")
    assert onnxruntime.InferenceSession is ORIGINAL


def test_a_session_describes_itself_as_libraries_expect(session, path):
    session.set_providers([("CPUExecutionProvider", {})])
    session.disable_fallback()
    session.enable_fallback()
    assert session.get_providers() == session._providers == CPU
    assert list(session.get_provider_options()) == CPU
    assert isinstance(session.get_session_options(), onnxruntime.SessionOptions)
    assert (session._model_path, session._model_bytes) == (path, None)
    assert [x.name for x in session.get_inputs() + session.get_outputs()] == ["x", "y", "z"]
    assert session.get_overridable_initializers() == [] and session.get_modelmeta().graph_name == "test"
    assert session.end_profiling() == "" and session.get_tuning_results() == []
    assert [x.name for x in session.get_input_memory_infos() + session.get_output_memory_infos()] == ["Cpu"] * 3
    assert len(session.get_input_epdevices()) == 1 and not hasattr(session, "no_such_method")


def test_ort_values_go_in_and_come_out(session):
    feed = {"x": OrtValue.ortvalue_from_numpy(X)}
    assert session.run(["y"], feed)[0].tolist() == Y
    results = [value.numpy() for value in session.run_with_ort_values(None, feed)]
    assert [x.tolist() for x in results] == [Y, (-X).tolist()]


@pytest.mark.parametrize("has_memory", [False, True])
def test_vectors_of_ort_values_go_in_and_come_out(session, has_memory):
    feeds, fetches, x = OrtValueVector(), OrtValueVector(), OrtValue.ortvalue_from_numpy(X)
    feeds.push_back(x._get_c_value())
    if has_memory:
        fetches.push_back(OrtValue.ortvalue_from_shape_and_type(X.shape, np.float32)._get_c_value())
    host = onnxruntime.OrtDevice.make("cpu", 0)._get_c_device()
    session.run_with_ortvaluevector(onnxruntime.RunOptions(), ["x"], feeds, ["y"], fetches, [host])
    assert [OrtValue(y).numpy().tolist() for y in fetches] == [Y]


def test_run_options_can_stop_a_run(session):
    options = onnxruntime.RunOptions()
    assert session.run(["y"], {"x": X}, run_options=options)[0].tolist() == Y
    options.terminate = True
    with pytest.raises(Exception, match="terminate"):
        session.run(["y"], {"x": X}, options)
    binding = session.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_output("y")
    with pytest.raises(Exception, match="terminate"):
        session.run_with_iobinding(binding, options)


def test_a_binding_can_be_made_from_its_class(session):
    binding = IOBinding(session)
    binding.bind_cpu_input("x", X)
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    assert [OrtValue(y).numpy().tolist() for y in binding.get_outputs_as_ortvaluevector()] == [Y]
    assert isinstance(session.io_binding(), IOBinding)


def test_bound_outputs_come_in_the_order_of_binding(session):
    binding = session.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_output("z")
    binding.bind_output("y", "cpu")
    binding.synchronize_inputs()
    session.run_with_iobinding(binding)
    binding.synchronize_outputs()
    assert [x.tolist() for x in binding.copy_outputs_to_cpu()] == [(-X).tolist(), Y]
    assert binding.get_outputs()[1].numpy().tolist() == Y
    binding.clear_binding_outputs()
    assert binding.copy_outputs_to_cpu() == []


def test_bound_memory_is_read_and_written_at_each_run(session):
    x, y, z = X.copy(), np.empty_like(X), OrtValue.ortvalue_from_shape_and_type(X.shape, np.float32)
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_output("y", "cpu", 0, onnx.TensorProto.FLOAT, y.shape, y.ctypes.data)
    binding.bind_ortvalue_output("z", z)
    for _ in range(2):
        x *= -2
        session.run_with_iobinding(binding)
        assert (y == np.maximum(x, 0)).all() and (z.numpy() == -x).all()


def test_bound_memory_of_the_wrong_size_is_left_alone(session):
    y = np.full((2, 3), 7, np.float32)
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", OrtValue.ortvalue_from_numpy(X))
    binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
    with pytest.raises((RuntimeError, onnxcl.InputError)):
        session.run_with_iobinding(binding)
    assert (y == 7).all()


def test_memory_on_another_device_is_refused(path):
    onnxcl.patch_onnxruntime()
    with pytest.raises(onnxcl.UnsupportedError, match="'cuda' memory"):
        onnxruntime.InferenceSession(path).io_binding().bind_input("x", "cuda", 0, np.float32, X.shape, X.ctypes.data)


def test_an_asynchronous_run_reports_results_and_failures(path):
    onnxcl.patch_onnxruntime()
    session, calls = onnxruntime.InferenceSession(path), queue.Queue()
    session.run_async(["y"], {"x": X}, lambda *call: calls.put(call), "mine")
    results, data, failure = calls.get(timeout=60)
    assert (results[0].tolist(), data, failure) == (Y, "mine", "")
    session.run_async(["w"], {"x": X}, lambda *call: calls.put(call), None)
    assert "no output 'w'" in calls.get(timeout=60)[2]


@pytest.mark.parametrize("only", ["relu.*", "other.onnx"])
def test_a_subclass_keeps_its_methods_and_attributes(path, only):
    onnxcl.patch_onnxruntime(only=only)

    class Scaled(onnxruntime.InferenceSession):
        def __init__(self, factor):
            super().__init__(path, providers=CPU)
            self.factor = factor

        def run(self, names, feed):
            return [x * self.factor for x in super().run(names, feed)]

    session = copy.deepcopy(Scaled(2))
    assert session.run(["y"], {"x": X})[0].tolist() == [[0, 4, 6]]
    assert session.run_with_ort_values(["y"], {"x": OrtValue.ortvalue_from_numpy(X)})[0].numpy().tolist() == Y
    assert is_on_device(session) == (only == "relu.*")


def test_a_pickled_session_keeps_its_options(path):
    onnxcl.patch_onnxruntime(device=onnxcl.devices()[0])
    stored = pickle.dumps(onnxruntime.InferenceSession(onnx.load(path).SerializeToString()))
    onnxcl.patch_onnxruntime(device="no such device")
    assert is_on_device(pickle.loads(stored))


def test_the_fallback_and_the_check_still_use_onnxruntime():
    model = make_model([make_node("Binarizer", ["x"], ["y"], domain="ai.onnx.ml")], {"x": X})
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    onnxcl.patch_onnxruntime(fallback="error")
    assert onnxcl.InferenceSession(model, fallback="allow").run(None, {"x": X})[0].tolist() == [[0, 1, 1]]
    assert onnxcl.check(model, {"x": X}, fallback="allow").ok
    with pytest.raises(onnxcl.UnsupportedError, match="Binarizer"):
        onnxruntime.InferenceSession(model.SerializeToString())


def test_a_library_of_custom_operators_hands_the_model_over(path, monkeypatch):
    onnxcl.patch_onnxruntime()
    monkeypatch.setattr(onnxruntime.SessionOptions, "register_custom_ops_library", lambda options, path: None)
    patch._notice_custom_operators.__wrapped__()  # around the stand-in, since a real library needs a C compiler
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library("replaces_relu.so")
    with pytest.warns(onnxcl.FallbackWarning, match="custom operators"):
        assert not is_on_device(onnxruntime.InferenceSession(path, options))


def test_a_method_newer_than_onnxcl_hands_the_model_over(path, monkeypatch):
    monkeypatch.setattr(ORIGINAL, "count_outputs", lambda self: len(self.get_outputs()), raising=False)
    onnxcl.patch_onnxruntime()
    with pytest.warns(onnxcl.FallbackWarning, match="count_outputs"):
        assert onnxruntime.InferenceSession(path).count_outputs() == 2


def test_what_only_onnxruntime_can_do_is_left_to_it_with_a_warning(path, tmp_path):
    onnxcl.patch_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.optimized_model_filepath = str(tmp_path / "relu.ort")
    with pytest.warns(onnxcl.FallbackWarning, match="optimized_model_filepath"):
        onnxruntime.InferenceSession(path, options)
    with pytest.warns(onnxcl.FallbackWarning, match="own format"):
        session = onnxruntime.InferenceSession((tmp_path / "relu.ort").read_bytes())
    assert session.run(["y"], {"x": X})[0].tolist() == Y
    onnxcl.patch_onnxruntime(fallback="error")
    with pytest.raises(onnxcl.UnsupportedError, match="own format"):
        onnxruntime.InferenceSession(tmp_path / "relu.ort")
