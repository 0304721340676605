import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from onnxcl import targets
from onnxcl.compiler import compile_graph
from onnxcl.graph.graph import Graph
from onnxcl.graph.primitives import Input
from onnxcl.graph.tensor import Tensor, constant
from onnxcl.targets.family import Family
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

    assert two_layers(described_target("unknown gpu"))[0] == ["contraction", "contraction"]
    known = targets.families()
    monkeypatch.setattr(targets, "families", lambda: [*known, Newcomer])
    launches, source = two_layers(described_target("unknown gpu"))
    assert launches == ["relay"] and "asm" not in source
    assert "asm" in two_layers(described_target("h100"))[1]


def test_every_file_s_family_is_found():
    assert {type(family).__name__ for family in targets.families()} >= {"Nvidia", "Pocl", "IntelCpu", "Emulators"}
    assert all(isinstance(family, Family) for family in targets.families())
