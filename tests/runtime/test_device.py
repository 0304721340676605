import subprocess
import sys

import pytest

import onnxcl
from onnxcl.runtime.opencl.device import choose_device


def test_a_device_is_chosen_by_number_kind_or_name(monkeypatch):
    pocl = next(device for device in onnxcl.devices() if device.platform == "Portable Computing Language")
    assert choose_device(onnxcl.devices().index(pocl)) is choose_device("PoCL") is choose_device(pocl) is pocl
    assert choose_device("cpu").kind == "cpu"
    monkeypatch.setenv("ONNXCL_DEVICE", "portable")
    assert choose_device() is pocl


@pytest.mark.parametrize("choice", ["no such chip", 9, -1])
def test_a_choice_that_matches_nothing_lists_the_devices(choice):
    with pytest.raises(onnxcl.DeviceError, match=r"No OpenCL device matches.*\n  0: "):
        choose_device(choice)


@pytest.mark.slow
@pytest.mark.parametrize("first", ["import tensorflow", "onnxcl.devices()"])
def test_pocl_compiles_beside_tensorflows_own_llvm(first, tmp_path, monkeypatch):
    monkeypatch.setenv("ONNXCL_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("POCL_KERNEL_CACHE", "0")
    program = f"import onnxcl; {first}; import tensorflow as tf; "
    program += "assert onnxcl.tf_function(lambda x: x * x, device='pocl', fallback='error')(tf.constant(3.0)) == 9"
    subprocess.run([sys.executable, "-c", program], check=True)
