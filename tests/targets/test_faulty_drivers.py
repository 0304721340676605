"""Kernels that a released driver gets wrong if it is left to itself."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from onnx.helper import make_node

from onnxcl.targets import traits_of
from tests.support import make_model, run_onnxcl
from tests.targets.devices import DEVICES


def mirrored():
    """Places reflected at both ends: the NOT of a 64-bit integer, then a maximum and a minimum."""
    feed = {"x": np.arange(8, dtype=np.int32).reshape(2, 4), "places": np.array([0, 2, 5, 8]), "shift": np.array([2])}
    nodes = [
        make_node("Sub", ["places", "shift"], ["at"]),
        make_node("Sub", ["before", "at"], ["low"]),
        make_node("Sub", ["after", "at"], ["high"]),
        make_node("Max", ["at", "low"], ["above"]),
        make_node("Min", ["above", "high"], ["inside"]),
        make_node("Gather", ["x", "inside"], ["y"], axis=1),
    ]
    model = make_model(nodes, feed, constants={"before": np.array([-1]), "after": np.array([7])})
    return run_onnxcl(model, feed, "cpu")[0].tolist()


def test_integers_are_inverted_correctly():
    before = dict(os.environ)
    assert mirrored() == [[1, 0, 3, 1], [5, 4, 7, 5]]
    assert os.environ.get("CL_CONFIG_LLVM_OPTIONS") == before.get("CL_CONFIG_LLVM_OPTIONS")


OPENED_BY_ANOTHER = """
import onnxcl
from onnxcl.runtime.opencl.device import choose_device
from onnxcl.runtime.opencl.driver import cl
from tests.targets.test_faulty_drivers import mirrored

theirs = cl.Context([choose_device("cpu")._handle])
try:
    print(mirrored())
except onnxcl.DeviceError as error:
    print(error)
"""


def test_a_driver_that_another_library_has_opened_is_right_or_refused(tmp_path):
    environment = os.environ | {"ONNXCL_CACHE_DIR": str(tmp_path)}
    said = subprocess.check_output(
        [sys.executable, "-c", OPENED_BY_ANOTHER], env=environment, cwd=Path(__file__).parents[2], text=True
    )
    assert said.strip() == "[[1, 0, 3, 1], [5, 4, 7, 5]]" or "CL_CONFIG_LLVM_OPTIONS=" in said


@pytest.mark.parametrize(
    ("version", "variables"),
    [
        ("2026.21.7.0", {}),
        ("2026.22.11.0.18_160000", {"CL_CONFIG_LLVM_OPTIONS": "-theirs -disable-x86-scalar-to-vector"}),
    ],
)
def test_only_a_driver_that_knows_the_option_is_given_it(monkeypatch, version, variables):
    monkeypatch.setenv("CL_CONFIG_LLVM_OPTIONS", "-theirs")
    device = replace(DEVICES["avx512"], platform="Intel(R) OpenCL", query={"driver_version": version}.get)
    assert traits_of(device).compiler_variables == variables
