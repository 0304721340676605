import re
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from onnxcl import targets
from onnxcl.codegen.portable_tiles import portable_tiles
from onnxcl.compiler import compile_graph
from onnxcl.graph.graph import Graph
from onnxcl.graph.primitives import Input
from onnxcl.graph.tensor import Tensor, constant
from onnxcl.runtime.opencl.device import _rank
from onnxcl.targets.family import Family
from tests.chips.chips import CHIPS
from tests.targets.devices import DEVICES, described_target

ROOT = Path(__file__).parents[2]
MAKERS = r"nvidia|hopper|ampere|\bptx|wgmma|\bamd\b|radeon|\bintel\b|adreno|\bmali\b|qualcomm|\bapple\b|pocl|oclgrind"
# The benchmark, and the advice on installing a driver.
MAY_NAME_MAKERS = ("onnxcl/targets/", "kernels/nvidia/", "onnxcl/bench/", "onnxcl/runtime/opencl/driver.py")


def test_only_the_targets_name_a_maker():
    files = [path for top in ("onnxcl", "kernels", "converters", "models") for path in (ROOT / top).rglob("*")]
    texts = {x.relative_to(ROOT).as_posix(): x.read_text(encoding="utf-8") for x in files if x.suffix in (".py", ".cl")}
    naming = {name for name, text in texts.items() if re.search(MAKERS, text, re.IGNORECASE)}
    assert [name for name in naming if not name.startswith(MAY_NAME_MAKERS)] == []


@pytest.mark.parametrize(("name", "units"), [("unknown gpu", []), ("a100", ["mma"]), ("h100", ["mma", "wgmma"])])
def test_a_generation_is_probed_for_its_own_units(name, units):
    assert [unit.name for unit in targets.traits_of(DEVICES[name]).units] == units


def two_layers(target):
    x, weights = Tensor.make(Input("x", (16, 64), np.dtype("f"))), constant(np.ones((64, 64), "f"))
    plan = compile_graph(Graph({"y": (x @ weights).map("tanh") @ weights}), target)
    return [launch.kernel.partition("_")[0] for launch in plan.launches], plan.prelude + "".join(plan.kernels.values())


def test_a_family_that_allows_relays_gets_no_other_maker_s_instructions(monkeypatch):
    class Newcomer:
        includes = staticmethod(lambda device: device.name == "A GPU")
        amend = staticmethod(lambda traits, device: replace(traits, target=replace(traits.target, suits_relays=True)))

    assert len(two_layers(described_target("unknown gpu"))[0]) == 2
    known = targets.families()
    monkeypatch.setattr(targets, "families", lambda: [*known, Newcomer])
    launches, source = two_layers(described_target("unknown gpu"))
    assert launches == ["relay"] and "asm" not in source
    assert "asm" in two_layers(described_target("h100"))[1]


def test_every_file_s_family_is_found():
    assert {type(family).__name__ for family in targets.families()} >= {"Nvidia", "Pocl", "IntelCpu", "Emulators"}
    assert all(isinstance(family, Family) for family in targets.families())


@pytest.mark.parametrize(
    ("chip", "cores", "instruction"),
    [
        ("gfx906", 60, None),
        ("gfx90a", 104, "mfma"),
        ("gfx1030", 72, None),
        ("gfx1100", 96, "wmma"),
        ("gfx1201", 64, "wmma4"),
        ("navi31", 96, None),
        ("skl", 3, None),
        ("tgllp", 6, None),
        ("dg2", 32, "dpas8"),
        ("bmg", 20, "dpas16"),
    ],
)
def test_cores_are_counted_as_their_makers_count_them(chip, cores, instruction):
    target = CHIPS[chip].target("fp16")
    assert (target.cores, target.features.instruction and target.features.instruction.name) == (cores, instruction)


def test_a_claim_is_not_used_until_it_has_been_checked():
    traits = targets.traits_of(CHIPS["gfx1100"].description)
    assert all(traits.claims) and not any(traits.target.features)


def test_cards_are_ranked_by_their_multipliers_and_not_by_their_compute_units():
    cards = [  # by their makers' figures for float32, without dual issue
        (replace(DEVICES["a100"], name="RTX 4080", compute_units=76), 2505),
        (CHIPS["gfx1030"].description, 2250),
        (CHIPS["gfx803"].description, 1340),
        (replace(CHIPS["dg2"].description, name="Arc A380", compute_units=128), 2450),
    ]

    def rank(described, clock):
        handle = SimpleNamespace(max_clock_frequency=clock, host_unified_memory=False)
        return _rank(SimpleNamespace(kind="gpu", _handle=handle, _traits=targets.traits_of(described)))

    assert all(rank(*better) < rank(*worse) for better, worse in pairwise(cards))


@pytest.mark.parametrize("chip", CHIPS)
def test_no_tile_takes_all_of_the_local_memory_that_a_driver_reports(chip):
    target = CHIPS[chip].target("fp16")
    tiles = [tile for operands in ("fp32", "fp16") for tile in portable_tiles(operands, target)]
    assert max(map(target.staged_bytes, tiles)) < CHIPS[chip].description.local_bytes
    assert {"fma", "direct", "sub_group"} <= {tile.unit for tile in tiles}


def test_no_template_uses_a_reserved_name():
    reserved = r"\b(quad|complex|imaginary|ulonglong)\b"
    assert not [x.name for x in ROOT.glob("kernels/*/*.cl") if re.search(reserved, x.read_text(encoding="utf-8"))]


@pytest.mark.parametrize(("name", "has_fma"), [("avx2", True), ("unknown gpu", False)])
def test_only_a_gpu_is_believed_when_its_driver_lists_no_fma(name, has_fma):
    described = replace(DEVICES[name], query={"single_fp_config": 0b111}.get)
    assert targets.traits_of(described).target.has_fma == has_fma
