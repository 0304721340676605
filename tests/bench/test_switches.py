"""Each optimisation that the benchmark can switch off is really off."""

from itertools import pairwise

import numpy as np
import pytest
from onnx import helper

import onnxcl
from onnxcl.bench import ours
from onnxcl.bench.contestant import Conditions
from onnxcl.bench.switches import SWITCHES, options_without
from onnxcl.bench.workload import Workload
from onnxcl.compiler import compile_graph
from onnxcl.graph.dims import recording
from onnxcl.runtime.opencl.context import open_context
from onnxcl.runtime.opencl.device import choose_device
from tests.bench.made_up import tiny_model
from tests.support import lower_whole, make_model


def plan_without(*off):
    """Of three blocks of a convolution, a scale and a ReLU, channels first."""
    rng, nodes, names = np.random.default_rng(0), [], ["x", "a", "b", "y"]
    for given, result in pairwise(names):
        nodes.append(helper.make_node("Conv", [given, "w"], [f"{result}1"], pads=[1] * 4))
        nodes.append(helper.make_node("Mul", [f"{result}1", "scale"], [f"{result}2"]))
        nodes.append(helper.make_node("Relu", [f"{result}2"], [result]))
    constants = {"w": rng.random((128, 128, 3, 3), np.float32), "scale": rng.random((128, 1, 1), np.float32)}
    feed = {"x": np.zeros((4, 128, 32, 32), np.float32)}
    graph = lower_whole(make_model(nodes, feed, constants=constants), feed)
    with recording():
        return compile_graph(graph, open_context(choose_device("cpu")).target(options_without(off)))


def kernels(plan):
    return [launch.kernel for launch in plan.launches]


def test_each_switch_of_the_compiler_changes_the_plan_in_its_own_way():
    full = plan_without()
    assert len(plan_without("fusion").launches) >= len(full.launches) + 3  # a ReLU each
    assert [any("mixing" in name for name in kernels(x)) for x in (full, plan_without("winograd"))] == [True, False]
    assert kernels(plan_without("layout")) != kernels(full)
    assert len(plan_without("folding").weights) > len(full.weights)  # the scales
    kept = plan_without("memory-reuse")
    assert kernels(kept) == kernels(full)
    assert {x.first for x in kept.scratch} == {0} != {x.first for x in full.scratch}


@pytest.mark.parametrize("job", ["inference", "training"])
def test_without_tuning_the_stored_tiles_are_not_read(job, monkeypatch):
    class Read(Exception):
        pass

    def load_tiles(*given):
        raise Read

    monkeypatch.setattr("onnxcl.engine.engine.load_tiles", load_tiles)
    feed = {"x": np.ones((2, 4), np.float32)} | ({"labels": np.int32([0, 1])} if job == "training" else {})
    workload = Workload(tiny_model(), feed, job=job, optimizer=onnxcl.SGD(0.01))
    conditions = Conditions(choose_device("cpu"), "fp32", None)
    assert [one.name for one in ours.enter_without(workload, conditions, ("tuning",))] == ["onnxcl.off"]
    with pytest.raises(Read):
        ours.enter(workload, conditions)


def test_a_switch_that_changes_nothing_says_so_though_both_plans_share_a_cache(command):
    status, out, _ = command("tiny.onnx --device cpu --seconds 1e-9 --off fusion --off winograd")
    rows = {name: line for line in out.splitlines() for name in SWITCHES if f" {name} " in line}
    assert status == 0
    assert "no effect" in rows["winograd"]
    assert "no effect" not in rows["fusion"]
    assert " 1 to " in rows["fusion"]  # launches
    assert "over 1 of 1 case" in out
