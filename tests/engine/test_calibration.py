"""A CPU stands in for a GPU of which nothing is known, behind drivers that miscompile, refuse and crash."""

from weakref import WeakKeyDictionary

import numpy as np
import pytest
from onnx.helper import make_node

import onnxcl
from onnxcl.codegen.cost_model import gpu_cycles
from onnxcl.codegen.portable_tiles import portable_tiles
from onnxcl.codegen.tile_rules import choose_tile
from onnxcl.engine import calibration
from onnxcl.engine.probe import with_features
from onnxcl.engine.trials import Pace, Timing
from onnxcl.graph.tiles import Problem
from onnxcl.plan.target import Options
from onnxcl.runtime.opencl.context import open_context
from onnxcl.runtime.opencl.device import choose_device
from onnxcl.targets import traits_of
from tests.chips.chips import CHIPS
from tests.support import assert_close, make_model, open_session

# Python imports this as it starts, so it stands between the child and its driver.
FAULTY_DRIVER = """
import os
import onnxcl.runtime.opencl.driver as driver

class Program(driver.cl.Program):
    def __init__(self, context, source, *binaries):
        if not binaries:
            {fault}
        super().__init__(context, source, *binaries)

driver.cl.Program = Program
"""
MISCOMPILE = 'source = source.replace("return mad(a, b, c);", "return a * b * 1.001f + c;")'
PRODUCT = Problem(1, 512, 512, 1, 512)


@pytest.fixture(autouse=True)
def first_use(monkeypatch, tmp_path):
    monkeypatch.setenv("ONNXCL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(calibration, "_known", WeakKeyDictionary())
    # How much a busy machine gets done in 15 s is no part of these tests.
    monkeypatch.setattr(calibration, "_SECONDS", 300)
    monkeypatch.setattr(calibration, "_LAST_START", 300)


@pytest.fixture
def behind(tmp_path, monkeypatch):
    """A driver with a fault, and only the last tile of two families to try."""

    def last_tiles(operands, target):
        tiles = {tile.unit: tile for tile in portable_tiles(operands, target) if tile.split_k == 1}
        return [tiles["fma"], tiles["direct"]] if operands == "fp32" else []

    def install(fault):
        monkeypatch.setattr(calibration, "portable_tiles", last_tiles)
        (tmp_path / "sitecustomize.py").write_text(FAULTY_DRIVER.format(fault=fault))
        monkeypatch.syspath_prepend(tmp_path)

    return install


def calibrated():
    context = open_context(choose_device("cpu"))
    return with_features(context, context.target(Options(portable=True)))


def units(target):
    return {x.tile.unit for x in target.gpu_costs.measured}


def test_the_first_use_says_that_it_measures_and_later_ones_do_not(behind, capsys, monkeypatch):
    behind("pass")
    feed, weights = {"x": np.arange(96, dtype=np.float32).reshape(8, 12)}, np.ones((12, 8), np.float32)
    model = make_model([make_node("MatMul", ["x", "w"], ["y"])], feed, constants={"w": weights})
    assert_close(open_session(model, "cpu", portable=True).run(None, feed), [feed["x"] @ weights], 0)
    first = calibrated()
    assert units(first) == {"fma", "direct"} and "is measuring" in capsys.readouterr().err
    assert first.features == choose_device("cpu")._traits.claims
    monkeypatch.setattr(calibration, "_known", WeakKeyDictionary())  # as in another process
    assert calibrated() == first and not capsys.readouterr().err


@pytest.mark.parametrize(
    "fault",
    [
        f'if " direct_" in source: {MISCOMPILE}',
        pytest.param('" direct_" in source and os.abort()', marks=pytest.mark.slow),
        pytest.param('source += "no C" * (" direct_" in source)', marks=pytest.mark.slow),
    ],
    ids=["wrong", "crash", "refused"],
)
def test_a_family_that_fails_is_never_chosen(behind, fault):
    behind(fault)
    target = calibrated()
    assert units(target) == {"fma"} and choose_tile(PRODUCT, target) == target.gpu_costs.measured[0].tile


@pytest.mark.slow
def test_features_that_are_only_claimed_are_not_used(behind):
    rounds_down = '.replace("convert_half4(x)", "convert_half4_rtz(x)").replace("half8(x)", "half8_rtz(x)")'
    behind(f'source = source.replace("sub_group_reduce_add", ""){rounds_down}')
    assert not any(calibrated().features)


@pytest.mark.slow
def test_a_device_that_gets_every_product_wrong_is_refused(behind):
    behind(MISCOMPILE)
    with pytest.raises(onnxcl.DeviceError, match="gets matrix products wrong"):
        calibrated()


@pytest.mark.slow
def test_a_hang_ends_with_the_time_that_calibration_has(behind, monkeypatch):
    monkeypatch.setattr(calibration, "_SECONDS", 3)
    behind("import time; time.sleep(1000)")
    target = calibrated()
    assert not any(target.features) and not units(target) and choose_tile(PRODUCT, target)


def test_without_a_cache_nothing_is_measured_again_and_again(monkeypatch, tmp_path, capsys):
    (tmp_path / "file").touch()
    monkeypatch.setenv("ONNXCL_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert not any(calibrated().features) and not capsys.readouterr().err


def imagined(monkeypatch, timing):
    """What calibration makes of a Radeon whose trials give these answers."""
    target = CHIPS["gfx1100"].target("fp16")
    context = open_context(choose_device("cpu"))
    monkeypatch.setattr(context, "traits", traits_of(CHIPS["gfx1100"].description))

    def answer(bench, trial, features, *candidate):
        return timing(*candidate, target) if candidate else Pace(1e-5, 1e11) if "copies" in trial.__name__ else True

    monkeypatch.setattr(calibration._Bench, "_ask", answer)
    return calibration.calibrated(context, context.target(Options("fp16")))


def at_rate(tile, rate, private_bytes=0):
    """`rate` multiply-adds a second on each core, and no waiting."""
    alone = [tile.rows * tile.columns * 128 * taps / rate for taps in (1, 9)]
    return Timing(alone, [16 * x for x in alone], 16, private_bytes)


def test_the_family_that_was_fastest_is_chosen_and_its_times_are_predicted(monkeypatch):
    target = imagined(monkeypatch, lambda operands, tile, _: at_rate(tile, 2e11 if tile.unit == "direct" else 1e11))
    large = Problem(1, 96 * 256, 512, 1, 1024)
    tile = choose_tile(large, target)
    assert tile.unit == "direct"
    cycles_per_second = target.gpu_costs.launch / 1e-5
    assert gpu_cycles(tile, large, target) / cycles_per_second == pytest.approx(256 * 512 * 1024 / 2e11, rel=0.01)


def test_a_tile_that_spills_is_dropped_and_so_is_an_instruction_that_fails_its_probe(monkeypatch):
    def timing(operands, tile, target):
        return "wrong" if tile.unit == "wmma" else at_rate(tile, 1e11, 64 if tile.part_columns == 8 else 0)

    target = imagined(monkeypatch, timing)
    assert target.features.instruction is None and target.features.has_half
    assert {x.tile.part_columns for x in target.gpu_costs.measured} == {4}


def test_right_products_of_halves_do_not_excuse_wrong_ones_of_floats(monkeypatch):
    with pytest.raises(onnxcl.DeviceError, match="gets matrix products wrong"):
        imagined(monkeypatch, lambda operands, tile, _: "wrong" if operands == "fp32" else at_rate(tile, 1e11))


def test_where_no_product_was_checked_none_uses_halves_or_sub_groups(monkeypatch):
    assert not any(imagined(monkeypatch, lambda *_: None).features[:3])
