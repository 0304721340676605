"""tinygrad on OpenCL, through its own reader of ONNX and its JIT. It chooses the device, and BEAM=2 makes it tune."""

import importlib.metadata
import os
from typing import Any

import numpy as np

from onnxcl.bench.contestant import Conditions, Contestant, Unavailable
from onnxcl.bench.peers.onnxruntime import simplified
from onnxcl.bench.workload import Workload

_WARMING_CALLS = 2  # its JIT records the second call, and replays from the third on


def enter(workload: Workload, conditions: Conditions) -> list[Contestant]:
    if conditions.precision != "fp32" or conditions.threads:
        raise Unavailable("it is measured only in fp32, on the whole device")
    os.environ.setdefault("DEV", "CL")  # which it reads as it is imported
    for file in importlib.metadata.files("pyopencl") or ():
        if file.name.startswith("libOpenCL"):  # the loader that we use, since the system may have none
            os.environ.setdefault("OPENCL_PATH", str(file.locate()))
    from tinygrad import Device, Tensor, TinyJit
    from tinygrad.nn.onnx import OnnxRunner

    device = Device[Device.DEFAULT]
    runner = OnnxRunner(Tensor(simplified(workload).SerializeToString()))
    feed = {name: Tensor(np.array(x)).realize() for name, x in workload.feed.items()}
    network = TinyJit(lambda **inputs: [x.contiguous().realize() for x in runner(inputs).values()])

    def call() -> Any:
        results = network(**feed)
        device.synchronize()
        return results

    for _ in range(_WARMING_CALLS):
        call()
    name = f"{getattr(device, 'device_name', '').strip()} ({Device.DEFAULT})"
    setup = f"data on the device, batch norm folded, TinyJit, BEAM={os.environ.get('BEAM', 0)}"
    return [Contestant("tinygrad", name, setup, call, lambda: [x.numpy() for x in call()])]
