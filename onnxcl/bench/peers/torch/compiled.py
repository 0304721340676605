"""`torch.compile` with frozen weights, and on a GPU in a CUDA graph."""

import torch
import torch._inductor.config
from torch.fx.experimental.proxy_tensor import make_fx

from onnxcl.bench.contestant import Conditions, Contestant
from onnxcl.bench.peers.torch.modules import Placed, as_list
from onnxcl.bench.peers.torch.peer import contestant, describe, prepare, ways_to_run
from onnxcl.bench.workload import Workload


def enter(workload: Workload, conditions: Conditions) -> list[Contestant]:
    device = prepare(conditions)
    ways = ways_to_run(workload, conditions, device)
    # One way, since each takes long to compile: inductor itself prefers channels-last, and fuses padding.
    style = next((style for style in ways if style.channels_last), next(iter(ways)))
    network = ways[style]()
    if isinstance(network, Placed):
        module = network.module
    else:  # tracing makes a translation's constants the buffers of a module, and only those are frozen
        module = make_fx(lambda *inputs: network.run(inputs))(*network.inputs)
    torch.compiler.reset()  # or earlier cases would count towards its limit of compilations for one function
    compiled = torch.compile(module, fullgraph=True, dynamic=False)

    def run() -> list[torch.Tensor]:
        with torch.no_grad():  # nothing is frozen while gradients are on
            return as_list(compiled(*network.inputs))

    # Not among compile's options, which hold only after the tracer has decided whether weights are inputs.
    torch._inductor.config.freezing = True
    run()  # compiles and tunes, which a capture does not allow
    remarks = ["frozen weights", *(describe(style) if len(ways) > 1 else [])]
    if torch._inductor.config.max_autotune:
        remarks.append("max-autotune")
    return [contestant("pytorch-compile", run, device, remarks)]
