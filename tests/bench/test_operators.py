import json

import numpy as np
import onnxruntime
import pytest

import onnxcl.operators  # noqa: F401
from onnxcl.bench.agreement import relative_error
from onnxcl.bench.operators import OPERATOR_CASES
from onnxcl.bench.peers.onnxruntime import expected_answer, expected_outputs
from onnxcl.bench.report.cliffs import cliffs
from onnxcl.bench.results import Case, Entry
from onnxcl.bench.timing import Timing
from onnxcl.bench.workload import Workload, load_model, make_workload, tolerance_for
from onnxcl.models.operators.forms import fed, node, normal
from onnxcl.operators.registry import LOWERINGS

WITHOUT_A_ROW = {
    "it has no input, so a call has nothing to compute": "Constant",
    "onnxruntime has no CPU kernel": """
        CausalConvWithState DequantizePacked Expm1 GeGLU GroupedMatMul LinearAttention Log1p LogCumSumExp Pack SwiGLU
        Unpack ai.onnx.preview.FlexAttention ai.onnx.preview.training.Adagrad ai.onnx.preview.training.Adam
        ai.onnx.preview.training.Gradient ai.onnx.preview.training.Momentum com.microsoft.BiasAdd
        com.microsoft.BiasSplitGelu com.microsoft.GroupNorm com.microsoft.NhwcConv com.microsoft.QLinearReduceMean
        com.microsoft.SkipGroupNorm onnxcl.TapeGradient onnxcl.Watch
    """,
}


def timed(model, ours, theirs):
    times = {"onnxcl": ours, "onnxruntime": theirs}
    entries = {name: Entry("ok", timing=Timing.of([[milliseconds / 1e3]])) for name, milliseconds in times.items()}
    return Case(model, None, "fp32", entries=entries)


def test_every_lowered_operator_has_a_row_or_a_reason():
    excused = {name for names in WITHOUT_A_ROW.values() for name in names.split()}
    assert LOWERINGS.keys() - {case.operator for case in OPERATOR_CASES.values()} == excused


@pytest.mark.slow
def test_operators_that_are_excused_for_it_have_no_kernel_in_onnxruntime():
    kernels = onnxruntime.capi._pybind_state.get_all_opkernel_def()
    names = {f"{x.domain}.{x.op_name}".lstrip(".") for x in kernels if x.provider == "CPUExecutionProvider"}
    assert "Conv" in names
    assert names.isdisjoint(WITHOUT_A_ROW["onnxruntime has no CPU kernel"].split())


@pytest.mark.slow
@pytest.mark.parametrize("name", OPERATOR_CASES)
def test_each_row_holds_its_operator_and_runs_in_onnxruntime(name):
    model = load_model(name)
    assert OPERATOR_CASES[name].operator in {f"{x.domain}.{x.op_type}".lstrip(".") for x in model.graph.node}
    assert all(x.size for x in expected_outputs(make_workload(name, model, None), 1))


def test_an_operator_is_timed_at_two_sizes_after_the_fixed_cost_and_in_no_mean(command, tmp_path):
    status, text, _ = command("operator:Neg --seconds 0.01 -o found.json")
    found = json.loads((tmp_path / "found.json").read_text())
    assert status == 0
    assert [case["model"] for case in found["cases"]] == ["one-node", "operator:Neg:small", "operator:Neg:large"]
    assert [case["shapes"]["x0"] for case in found["cases"][1:]] == [[1, 64, 28, 56], [1, 64, 280, 56]]
    assert not found["summaries"]
    assert "Beyond 3 times onnxruntime's time" in text


@pytest.mark.parametrize(("operator", "may_differ"), [("QuantizeLinear", True), ("BitwiseNot", False)])
def test_only_a_quantised_result_may_be_a_step_off(operator, may_differ):
    form = node(normal(64), 0.01) if may_differ else node(fed(np.arange(64, dtype=np.uint8)))
    workload = Workload(form.model(operator), form.values(fed=True))
    [expected] = expected_answer(workload, 1)
    error = relative_error([expected.astype(np.uint8) ^ 1], [expected])
    assert (error <= tolerance_for(workload, "fp32")) == may_differ


def test_a_misspelt_operator_gets_a_suggestion(command):
    status, _, message = command("operator:Topk")
    assert status == 2
    assert "Did you mean 'operator:TopK'?" in message


def test_cliffs_are_listed_worst_first_without_the_fixed_cost():
    cases = [
        timed("one-node", 0.11, 0.01),
        timed("operator:Neg:small", 0.15, 0.02),  # 7.5 times, but 2.5 without the fixed cost
        timed("operator:Neg:large", 0.9, 0.2),
        timed("operator:TopK:small", 1.0, 1.0),
        timed("operator:TopK:large", 90.1, 10.0),
        timed("resnet50", 100.0, 1.0),
    ]
    assert list(cliffs(cases)) == [
        "Beyond 3 times onnxruntime's time in fp32, 0.100 ms of a call aside: 2",
        "     9.0  operator:TopK:large, 90.100 ms against 10.000",
        "     4.0  operator:Neg:large, 0.900 ms against 0.200",
        "Beyond 20 times the time for 10 times the size: 1",
        "    90.1  operator:TopK, against 10.0 in onnxruntime",
    ]
    assert not list(cliffs([cases[0], cases[-1]]))
