"""A loop of short kernels as one launch, for a CPU, whose threads take longer to wake than such a kernel to run."""

from collections.abc import Sequence
from typing import NamedTuple

from onnxcl.codegen.group import Group, Setting
from onnxcl.codegen.kernel import Kernel, Rendered
from onnxcl.graph.dims import Dim, hint
from onnxcl.graph.tensor import Tensor

COUNTER_WORDS = 64  # words, which must be zero: two cache lines that are not fetched together
_TENSORS = 58  # what a kernel's arguments have room for
_WORKERS = 8  # more would only wait for each other
_LONGEST = 2**36  # operations, since Ctrl-C cannot end a launch. The tasks must also be fewer than 2³¹


class KernelCall(NamedTuple):
    arguments: str
    first: int  # of its tasks, among those of an iteration
    workers: int


def render_whole_loop(
    steps: Sequence[Rendered], group: Group, iterations: Dim, counters: Tensor, setting: Setting
) -> Rendered | None:
    """`group` holds all that the `steps` compute and store, and `counters`. None if that is too much for one kernel."""
    kernel, calls, tasks = Kernel(group, setting), list[KernelCall](), 0
    for step in steps:
        pointers = ["sizes" if x is None else kernel.pointer(x) for x in step.arguments]
        workers = min(hint(step.groups), setting.target.cores, _WORKERS)
        calls.append(KernelCall("".join(f"{pointer}, 0, " for pointer in pointers), tasks, workers))
        tasks += workers
    work = sum(hint(x.op.flops(x.spec, *(source.spec for source in x.inputs))) for x in group.nodes)
    if len(kernel.arguments) > _TENSORS or iterations * max(work, tasks * _LONGEST // 2**31) >= _LONGEST:
        return None
    if any(None in step.arguments for step in steps):
        kernel.used_sizes.update(setting.sizes[:1])
    functions = [step.as_function().replace("$name", f"$name_{number}") for number, step in enumerate(steps)]
    variables = {"steps": calls, "per_iteration": tasks, "iterations": iterations, "counters": kernel.pointer(counters)}
    return kernel.render(
        "cpu/whole_loop", max(call.workers for call in calls), 1, functions="\n".join(functions), **variables
    )
