"""OpenVINO on the CPU, set for latency and held to float32, which it would otherwise trade for bfloat16."""

import sys
from typing import Any

import numpy as np

from onnxcl.bench.contestant import Conditions, Contestant
from onnxcl.bench.machine import cpu_threads
from onnxcl.bench.workload import Workload


def enter(workload: Workload, conditions: Conditions) -> list[Contestant]:
    # Importing OpenVINO sends an event to Intel's analytics, unless it cannot import the module that does so.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    import openvino

    core, feed = openvino.Core(), dict(workload.feed)
    threads = conditions.threads or cpu_threads(conditions.device)
    model = core.read_model(workload.model.SerializeToString())
    model.reshape({name: list(x.shape) for name, x in feed.items()})  # it has faster kernels for fixed shapes
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_HYPER_THREADING": True,  # or it would take fewer threads than the others, where cores are shared
        "ENABLE_CPU_PINNING": False,  # or it would pin the calling thread, which the others use too
    }
    compiled = core.compile_model(model, "CPU", settings)
    request = compiled.create_infer_request()

    def run() -> Any:
        return request.infer(feed, share_inputs=True, share_outputs=True)

    def outputs() -> list[Any]:
        results = run()
        return [np.array(results[value.name]) for value in workload.model.graph.output]

    setup = (
        f"NumPy to NumPy without copies, f32, fixed shapes, threads: {compiled.get_property('INFERENCE_NUM_THREADS')}"
    )
    return [Contestant("openvino", core.get_property("CPU", "FULL_DEVICE_NAME").strip(), setup, run, outputs)]
