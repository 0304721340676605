"""PyTorch at its best: cuDNN autotuned, the faster memory format, and on a GPU a CUDA graph."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

import torch

from onnxcl.bench.contest import fastest
from onnxcl.bench.contestant import Conditions, Contestant, Unavailable
from onnxcl.bench.machine import cpu_threads
from onnxcl.bench.peers.torch.modules import Placed, module_styles
from onnxcl.bench.peers.torch.network import Network, Style, styles
from onnxcl.bench.peers.torch.program import translate
from onnxcl.bench.peers.torch.rewrites import optimise
from onnxcl.bench.workload import Workload
from onnxcl.models.wide.networks import WIDE

HALVES = {"fp16": torch.float16, "bf16": torch.bfloat16}
_WARMING_CALLS = 3
Result = TypeVar("Result")


def enter(workload: Workload, conditions: Conditions) -> list[Contestant]:
    device = prepare(conditions)
    ways = ways_to_run(workload, conditions, device)

    def in_style(style: Style) -> Contestant:
        eager = [] if device.type == "cuda" else ["eager"]
        return contestant("pytorch", ways[style](), device, eager + (describe(style) if len(ways) > 1 else []))

    return fastest(partial(in_style, style) for style in ways)


def ways_to_run(
    workload: Workload, conditions: Conditions, device: torch.device
) -> Mapping[Style, Callable[[], Network | Placed]]:
    """The module itself if the network was written in PyTorch, and otherwise a translation of its ONNX."""
    placement = workload.feed, device, HALVES.get(conditions.precision, torch.float32)
    if workload.name in WIDE:
        module = WIDE[workload.name].build()
        return {style: partial(Placed, module, *placement, style) for style in module_styles(module)}
    program = optimise(translate(workload))
    return {style: partial(Network, program, *placement, style) for style in styles(program)}


def prepare(conditions: Conditions) -> torch.device:
    device = _choose_device(conditions)
    torch.set_num_threads(conditions.threads or cpu_threads(conditions.device))
    # Convolutions use tf32 unless told not to. A graph keeps the kernels that were chosen at its capture.
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = conditions.precision != "fp32"
    torch.backends.cudnn.benchmark = True
    return device


def device_name(device: torch.device) -> str:
    return f"{torch.cuda.get_device_name(device)} ({device})" if device.type == "cuda" else "cpu"


def capture(function: Callable[[], Result]) -> Callable[[], Result]:
    """`function` as one CUDA graph, whose replay does not wait. It is called a few times first."""
    # cuDNN tunes, and cuBLAS takes its workspace, on the first calls on a stream. Neither can be captured.
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(side):  # around the capture too, which does not restore the stream if it fails
        for _ in range(_WARMING_CALLS):
            function()
        torch.cuda.synchronize()
        with torch.cuda.graph(graph, stream=side):
            result = function()

    def replay(owner: object) -> Result:
        graph.replay()
        return result

    return partial(replay, function)  # the graph reads the function's tensors, but does not keep them alive


def contestant(
    name: str, network: Callable[[], list[torch.Tensor]], device: torch.device, remarks: list[str]
) -> Contestant:
    call = network
    if device.type == "cuda":
        replay, stream = capture(network), torch.cuda.current_stream()

        def call() -> list[torch.Tensor]:
            results = replay()
            stream.synchronize()
            return results

    def outputs() -> list[Any]:
        return [as_array(x) for x in call()]

    setup = ", ".join(["data on the device", *(["CUDA graph"] if device.type == "cuda" else []), *remarks])
    return Contestant(name, device_name(device), setup, call, outputs)


def as_array(x: torch.Tensor) -> Any:
    """NumPy has no bfloat16."""
    return (x.float() if x.dtype == torch.bfloat16 else x).cpu().numpy()


def describe(style: Style) -> list[str]:
    layout = "channels-last" if style.channels_last else "channels-first"
    return [layout, "uneven pads cropped"] if style.crop else [layout]


def _choose_device(conditions: Conditions) -> torch.device:
    if conditions.device.kind == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise Unavailable(f"torch {torch.__version__} finds no GPU")
    names = [torch.cuda.get_device_name(number) for number in range(torch.cuda.device_count())]
    # Drivers may spell one card differently, so one with another name is not refused: the report names it.
    number = names.index(conditions.device.name) if conditions.device.name in names else 0
    torch.cuda.set_device(number)
    torch.cuda.empty_cache()  # what earlier cases left
    return torch.device("cuda", number)
