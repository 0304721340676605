"""onnxruntime's WebGPU provider: what owners of other makers' GPUs would use instead. It chooses the GPU itself."""

from functools import cache, partial
from typing import Any

import numpy as np
import onnx
import onnxruntime

from onnxcl.bench.contest import fastest
from onnxcl.bench.contestant import Conditions, Contestant, Unavailable
from onnxcl.bench.machine import cpu_threads
from onnxcl.bench.peers.onnxruntime import expected_outputs, with_fixed_sizes
from onnxcl.bench.workload import Workload

_MARKER = np.zeros(4, np.float32)
# With sums in halves, its results are too far off to be compared.
_SETTINGS = {"validationMode": "disabled", "enableInt64": "1", "enableMatmulFp32Accumulation": "1"}


def enter(workload: Workload, conditions: Conditions) -> list[Contestant]:
    if conditions.device.kind == "cpu" or conditions.precision == "tf32":
        raise Unavailable("it is measured only on a GPU, in fp32 and fp16")
    model = with_fixed_sizes(workload)
    if conditions.precision == "fp16":
        from onnxruntime.transformers.float16 import convert_float_to_float16

        model = convert_float_to_float16(model, keep_io_types=True)
    forms = [np.zeros_like(x) for x in expected_outputs(workload, cpu_threads(conditions.device))]
    ways = [(layout, is_captured) for layout in ("NHWC", "NCHW") for is_captured in (True, False)]
    return fastest(partial(_contestant, model, workload, forms, *way) for way in ways)


@cache
def _provider() -> Any:
    import onnxruntime_ep_webgpu as webgpu

    onnxruntime.disable_telemetry_events()
    onnxruntime.register_execution_provider_library("webgpu", webgpu.get_library_path())
    found = [device for device in onnxruntime.get_ep_devices() if device.ep_name == webgpu.get_ep_name()]
    if not found:
        raise Unavailable("it finds no GPU. On Linux it needs Vulkan's loader")
    return found[0]


def _contestant(
    model: onnx.ModelProto, workload: Workload, forms: list[Any], layout: str, is_captured: bool
) -> Contestant:
    """`forms` have the shapes and types of the outputs."""
    options, provider = onnxruntime.SessionOptions(), _provider()
    options.log_severity_level = 4
    settings = {"preferredLayout": layout, "enableGraphCapture": str(int(is_captured))}
    options.add_provider_for_devices([provider], settings | _SETTINGS)
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    binding = session.io_binding()

    def on_device(x: Any) -> Any:
        value = session.create_ortvalue_from_shape_and_type(x.shape, x.dtype, "webgpu")
        onnxruntime.copy_tensors([onnxruntime.OrtValue.ortvalue_from_numpy(x)], [value])
        return value

    def on_host(value: Any, like: Any) -> Any:
        copy = onnxruntime.OrtValue.ortvalue_from_numpy(np.empty_like(like))
        onnxruntime.copy_tensors([value], [copy])
        return copy.numpy().copy()

    inputs = {name: on_device(x) for name, x in workload.feed.items()}
    results, marker = [on_device(x) for x in forms], on_device(_MARKER)
    for name, value in inputs.items():
        binding.bind_ortvalue_input(name, value)
    for output, value in zip(session.get_outputs(), results, strict=True):
        binding.bind_ortvalue_output(output.name, value)

    def call() -> None:
        session.run_with_iobinding(binding)
        on_host(marker, _MARKER)  # its queue is in order, and this is the cheapest way to wait for it

    def outputs() -> list[Any]:
        call()
        return [on_host(*pair) for pair in zip(results, forms, strict=True)]

    setup = f"data on the device, {layout}, {'a captured graph' if is_captured else 'no captured graph'}"
    return Contestant("webgpu", "the GPU that WebGPU prefers", setup, call, outputs)
