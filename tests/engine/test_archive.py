import numpy as np
import pytest
from onnx.helper import make_node

from onnxcl.importer import lower
from tests.support import assert_close, make_model, open_session

TABLE = np.arange(200, dtype=np.float32)


def large_model(table=TABLE):
    """The entries of `table` at the places where x is not zero, through 2,000 nodes and two stages."""
    nodes = [make_node("Identity", [f"v{i - 1}" if i else "x"], [f"v{i}"]) for i in range(2000)]
    nodes += [make_node("NonZero", ["v1999"], ["places"]), make_node("Gather", ["table", "places"], ["y"])]
    return make_model(nodes, {"x": np.ones(1, np.int32)}, constants={"table": table})


def check(model, length, table=TABLE):
    x = np.arange(length, dtype=np.int32) % 2
    assert_close(open_session(model, "cpu").run(None, {"x": x}), [table[None, 1:length:2]])


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("ONNXCL_CACHE_DIR", str(tmp_path))


def test_the_next_session_lowers_nothing_whatever_its_size(monkeypatch):
    check(large_model(), 6)
    monkeypatch.delattr(lower, "lower")
    check(large_model(), 6)
    check(large_model(), 15)


def test_other_weights_or_a_damaged_entry_are_compiled_afresh(tmp_path):
    check(large_model(), 6)
    check(large_model(-TABLE), 6, -TABLE)
    arrays = list((tmp_path / "weights").iterdir())
    assert arrays
    for entry in arrays:
        entry.write_bytes(entry.read_bytes()[:-1] + b"?")
    check(large_model(), 6)


def test_a_large_model_is_lowered_once_for_every_length(monkeypatch):
    session = open_session(large_model(), "cpu")
    for length in (6, 10, 31):
        assert_close(session.run(None, {"x": np.arange(length, dtype=np.int32) % 2}), [TABLE[None, 1:length:2]])
        monkeypatch.setattr(lower, "lower", None)


def test_lengths_keep_their_symbols_through_the_host(monkeypatch):
    nodes = [make_node("Neg", [f"v{i - 1}" if i else "x"], [f"v{i}"]) for i in range(2)]
    nodes += [make_node("Identity", [f"v{i - 1}"], [f"v{i}"]) for i in range(2, 2000)]
    nodes += [make_node("SequenceConstruct", ["v1999"], ["list"]), make_node("SequenceAt", ["list", "zero"], ["item"])]
    model = make_model([*nodes, make_node("Neg", ["item"], ["y"])], {"x": TABLE}, constants={"zero": 0})
    session = open_session(model, "cpu")
    for length in (6, 10, 31):
        assert_close(session.run(None, {"x": TABLE[:length]}), [-TABLE[:length]])
        monkeypatch.setattr(lower, "lower", None)
