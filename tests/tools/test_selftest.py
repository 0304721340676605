"""The self-test meets drivers that miscompile, refuse, crash and hang."""

import json
import sys
from pathlib import Path

import pytest

from onnxcl.cli import main
from onnxcl.tools.selftest.cases import CASES
from onnxcl.tools.selftest.supervisor import SelfTest

# Python imports this as it starts, so it stands between the worker and its driver.
FAULTY_DRIVER = """
import os, re, sys, time

if "onnxcl-test-" in os.environ.get("ONNXCL_CACHE_DIR", ""):
    import onnxcl.runtime.opencl.driver as driver

    sys.frozen = True  # so that no other process builds a kernel

    class Program(driver.cl.Program):
        def __init__(self, context, source, *binaries):
            if not binaries:
                {fault}
            super().__init__(context, source, *binaries)

    driver.cl.Program = Program
"""
# Each product is a thousandth too large.
MISCOMPILE = r'source = re.sub(r"return (mad.a, b, c.|a . b . c);", "return a * b * 1.001f + c;", source)'


@pytest.fixture
def break_driver(tmp_path, monkeypatch):
    def install(fault):
        (tmp_path / "sitecustomize.py").write_text(FAULTY_DRIVER.format(fault=fault))
        monkeypatch.syspath_prepend(tmp_path)

    return install


@pytest.fixture
def cli(capsys, monkeypatch):
    def run(*arguments, only=CASES):
        for name in set(CASES) - set(only):
            monkeypatch.delitem(CASES, name)
        with pytest.raises(SystemExit) as stop:
            main(["devices", *arguments])
        return stop.value.code, *capsys.readouterr()

    return run


def test_a_wrong_result_is_reported_and_the_rest_goes_on(cli, break_driver):
    break_driver(MISCOMPILE)
    status, out, _ = cli("--test", only=["integers", "products"])
    lines = [line.split()[:2] for line in out.splitlines()]
    assert status == 1 and ["ok", "integers"] in lines and ["MISMATCH", "products"] in lines
    assert "1 of 2 tests failed" in out and "onnxcl devices --test --json" in out


@pytest.mark.slow
def test_a_crash_costs_one_test(cli, break_driver):
    break_driver('"contraction_" in source and (os.write(1, b"last words"), os.abort())')
    status, out, _ = cli("--test", "--json", only=["products", "depthwise and pooling"])
    crashed, passed = json.loads(out)["tests"]
    assert (status, crashed["verdict"], passed["verdict"]) == (1, "crashed", "ok")
    assert "SIGABRT" in crashed["problem"] or sys.platform == "win32"
    assert "last words" in crashed["log"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "name", "verdict"),
    [
        (MISCOMPILE, "training", "mismatch"),
        ('source += "no C" * ("contraction_" in source)', "products", "failed"),
        ('"contraction_" in source and time.sleep(1000)', "products", "hung"),
    ],
)
def test_other_faults_cost_one_test(break_driver, fault, name, verdict):
    break_driver(fault)
    with SelfTest(None, 30) as test:
        assert [outcome.verdict for outcome in test.run([name, "integers"])] == [verdict, "ok"]


@pytest.mark.slow
@pytest.mark.parametrize("device", [None, "pocl"])
def test_a_sound_driver_passes_on_every_template(cli, device):
    status, out, err = cli("--test", "--json", *(["--device", device] if device else []))
    assert status != 2, err
    report = json.loads(out)
    assert (status, report["ok"], len(report["tests"])) == (0, True, len(CASES)), report
    templates = {path.stem for path in Path(__file__).parents[2].glob("kernels/cpu/*.cl")} - {"softmax"}  # only macros
    assert templates <= {kernel for test in report["tests"] for kernel in test["kernels"]}


def test_a_device_that_is_not_there_is_an_error(cli):
    status, _, err = cli("--test", "--device", "abacus")
    assert status == 2 and "No OpenCL device matches 'abacus'" in err
    assert cli("--device", "cpu")[0] == 2
