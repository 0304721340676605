import numpy as np
import onnx
import pytest
from onnx.helper import make_graph, make_node, make_tensor, make_tensor_value_info

import onnxcl
from onnxcl.importer import lower
from onnxcl.storage.container import checksum
from tests.inference.services import answer, dense, rows, weights
from tests.support import assert_close, make_model, open_session

W, X = weights(48), rows(4, 48)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    session = open_session(dense(W))
    session.run(None, {"x": X})
    session.save(path := tmp_path_factory.mktemp("saved") / "model.onnxcl")
    return path


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("ONNXCL_CACHE_DIR", str(tmp_path / "cache"))


@pytest.mark.parametrize("device", [None, "pocl"])
def test_a_saved_file_starts_without_lowering_or_building(device, monkeypatch, tmp_path):
    session = open_session(dense(W), device)
    for count in (4, 5):
        session.run(None, {"x": rows(count, 48)})
    session.save(path := tmp_path / "model.onnxcl")
    del session
    monkeypatch.setenv("ONNXCL_CACHE_DIR", str(tmp_path / "another"))
    monkeypatch.delattr(lower, "lower")
    for source, count in ((path, 4), (str(path), 11)):
        session, x = open_session(source, device), rows(count, 48)
        assert_close(session.run(None, {"x": x}), answer(x, W))
        assert session.stats().kernels_built == 0


@pytest.mark.parametrize(("device", "count"), [("pocl", 4), (None, 9)])
def test_another_device_or_shape_compiles_from_the_model_inside(saved, device, count):
    assert_close(open_session(saved, device).run(None, {"x": rows(count, 48)}), answer(rows(count, 48), W))


def test_kernels_are_built_again_for_a_cpu_with_other_instructions(monkeypatch, tmp_path):
    session = open_session(dense(W), "cpu")
    session.run(None, {"x": X})
    session.save(path := tmp_path / "model.onnxcl")
    monkeypatch.setattr("onnxcl.runtime.opencl.program.instruction_sets", lambda: "fewer")
    monkeypatch.setattr("onnxcl.engine.archive.instruction_sets", lambda: "fewer")
    session = open_session(path, "cpu")
    assert_close(session.run(None, {"x": X}), answer(X, W))
    assert session.stats().kernels_built > 0


def test_saving_again_keeps_the_plans_that_were_not_used(saved, monkeypatch, tmp_path):
    (path := tmp_path / "again.onnxcl").write_bytes(saved.read_bytes())
    open_session(path).save(path)
    monkeypatch.delattr(lower, "lower")
    assert_close(open_session(path).run(None, {"x": X}), answer(X, W))


def test_a_file_can_be_saved_over_while_sessions_use_it(tmp_path):
    old, new, x = weights(600), -weights(600), rows(4, 600)  # too large to be read at once
    open_session(dense(old)).save(path := tmp_path / "model.onnxcl")
    first, second = open_session(path), open_session(path)
    first.save(path)
    open_session(dense(new)).save(path)
    for session, expected in ((first, old), (second, old), (open_session(path), new)):
        assert_close(session.run(None, {"x": x}), answer(x, expected))


def test_the_plans_of_branches_and_later_stages_are_saved(monkeypatch, tmp_path):
    def branch(operator):
        result = make_tensor_value_info(operator, onnx.TensorProto.FLOAT, None)
        return make_graph([make_node(operator, ["x"], [operator])], operator, [], [result])

    feeds = [{"x": np.float32([-1, 0, 2]), "which": np.array(which)} for which in (True, False)]
    choice = make_node("If", ["which"], ["z"], then_branch=branch("Relu"), else_branch=branch("Neg"))
    session = open_session(make_model([choice, make_node("NonZero", ["z"], ["y"])], feeds[0]))
    for feed in feeds:
        session.run(None, feed)
    session.save(path := tmp_path / "model.onnxcl")
    monkeypatch.delattr(lower, "lower")
    session = open_session(path)
    assert [session.run(None, feed)[0].tolist() for feed in feeds] == [[[2]], [[0, 2]]]


def test_weights_of_any_form_survive(tmp_path):
    values = np.arange(2000) % 100
    model = make_model([make_node("Cast", ["w"], ["v"], to=1), make_node("Add", ["x", "v"], ["y"])], {"x": X[0]})
    model.graph.initializer.append(make_tensor("w", onnx.TensorProto.BFLOAT16, [2000], values.tolist()))
    open_session(model).save(path := tmp_path / "model.onnxcl")
    assert_close(open_session(path).run(None, {"x": np.ones(2000, np.float32)}), [np.float32(values + 1)])


def test_damage_anywhere_is_a_clear_error(saved):
    whole = saved.read_bytes()
    flips = [16, 24, 40, whole.index(W.tobytes()[:64]) + 5000, len(whole) - 9]
    flipped = [whole[:n] + bytes([whole[n] ^ 1]) + whole[n + 1 :] for n in flips]
    for damaged in (*flipped, whole[:20], whole[:-1], whole[: len(whole) // 2], whole + b"?"):
        with pytest.raises(onnxcl.ModelError, match="damaged"):
            open_session(damaged)
    with pytest.raises(onnxcl.ModelError, match=r"version 2.*Upgrade"):
        open_session(whole[:8] + b"\2" + whole[9:])


@pytest.mark.parametrize("name", ["missing/model.onnxcl", "model.onnx", "."])
def test_a_bad_path_leaves_nothing_behind(name, tmp_path):
    (folder := tmp_path / "outer" / "inner").mkdir(parents=True)
    with pytest.raises(onnxcl.InputError):
        open_session(dense(W)).save(folder / name)
    assert list(folder.parent.rglob("*")) == [folder]


@pytest.mark.parametrize("damage", ["two words swapped", "two sectors swapped", "two rows swapped", "two signs"])
def test_damage_that_keeps_a_sum_fails_the_checksum(damage):
    whole = np.random.default_rng(0).integers(0, 256, 2**20 + 5000, np.uint8)
    data = whole.copy()
    if size := {"two words swapped": 8, "two sectors swapped": 512, "two rows swapped": 4096}.get(damage):
        data[: 2 * size] = np.roll(data[: 2 * size], size)
    else:
        data[[7, 15]] ^= 0x80
    assert checksum([data]) != checksum([whole]) == checksum(np.split(whole, [8192]))
