"""PyTorch at its best: cuDNN autotuned, the faster memory format, and on a GPU a CUDA graph."""

from __future__ import annotations

from typing import Any

import torch

from onnxcl.bench.contestant import Conditions, Contestant, Unavailable
from onnxcl.bench.machine import cpu_threads
from onnxcl.bench.timing import interleave
from onnxcl.bench.torch_network import Network, Style, styles
from onnxcl.bench.torch_program import translate
from onnxcl.bench.torch_rewrites import polish
from onnxcl.bench.workload import Workload

_TRIAL_SECONDS = 0.15  # for each style
_WARMING_CALLS = 3


def enter(workload: Workload, conditions: Conditions) -> list[Contestant]:
    device = _choose_device(conditions)
    torch.set_num_threads(conditions.threads or cpu_threads(conditions.device))
    # Convolutions use tf32 unless told not to. A graph keeps the kernels that were chosen at its capture.
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = conditions.precision != "fp32"
    torch.backends.cudnn.benchmark = True
    floats = torch.float16 if conditions.precision == "fp16" else torch.float32
    program = polish(translate(workload))
    choices = styles(program)
    candidates = {}
    for style in choices:
        network = Network(program, workload.feed, device, floats, style)
        contestant = _contestant(network, device, _describe(style) if len(choices) > 1 else [])
        candidates[contestant.setup] = contestant
    timings = interleave({setup: one.call for setup, one in candidates.items()}, _TRIAL_SECONDS * len(candidates))
    return [candidates[min(timings, key=lambda setup: timings[setup].median)]]


class CapturedNetwork:
    """A network as one CUDA graph."""

    def __init__(self, network: Network) -> None:
        self._network = network  # the graph reads its tensors, but does not keep them alive
        self._stream = torch.cuda.current_stream()
        # cuDNN tunes, and cuBLAS takes its workspace, on the first calls on a stream. Neither can be captured.
        side = torch.cuda.Stream()
        side.wait_stream(self._stream)
        with torch.cuda.stream(side):
            for _ in range(_WARMING_CALLS):
                network()
        torch.cuda.synchronize()
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph, stream=side):
            self._results = network()

    def __call__(self) -> list[torch.Tensor]:
        self._graph.replay()
        self._stream.synchronize()
        return self._results


def _contestant(network: Network, device: torch.device, remarks: list[str]) -> Contestant:
    call: Network | CapturedNetwork = network
    name, how = "cpu", "eager"
    if device.type == "cuda":
        call = CapturedNetwork(network)
        name, how = f"{torch.cuda.get_device_name(device)} ({device})", "CUDA graph"

    def outputs() -> list[Any]:
        return [x.cpu().numpy() for x in call()]

    return Contestant("pytorch", name, ", ".join(["data on the device", how, *remarks]), call, outputs)


def _describe(style: Style) -> list[str]:
    return ["channels-last" if style.channels_last else "channels-first", *["uneven pads cropped"] * style.crop]


def _choose_device(conditions: Conditions) -> torch.device:
    if conditions.device.kind == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise Unavailable(f"torch {torch.__version__} finds no GPU")
    names = [torch.cuda.get_device_name(number) for number in range(torch.cuda.device_count())]
    # Drivers may spell one card differently, so a stranger is not refused: the report names it.
    number = names.index(conditions.device.name) if conditions.device.name in names else 0
    torch.cuda.set_device(number)
    torch.cuda.empty_cache()  # what earlier cases left
    return torch.device("cuda", number)
