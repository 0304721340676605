"""Short kernels as one launch, for a CPU, whose threads take longer to wake than such a kernel to run."""

from collections.abc import Sequence
from typing import NamedTuple

from onnxcl.codegen.group import Group, Setting
from onnxcl.codegen.kernel import COUNTERS, Kernel, Rendered
from onnxcl.codegen.relay import stage_starts
from onnxcl.graph.dims import Dim, hint

TENSORS = 58  # what a kernel's arguments have room for
_LOOP_WORKERS, _WORKERS = 8, 32  # more would only wait for each other
_LONGEST = 2**36  # operations, since Ctrl-C cannot end a launch. The tasks must also be fewer than 2³¹


class KernelCall(NamedTuple):
    function: int
    arguments: str
    first: int  # of its tasks, among those of an iteration
    waits_for: int  # the tasks before this one
    workers: int


def render_cpu_relay(
    groups: Sequence[Group], steps: Sequence[Rendered], whole: Group, iterations: Dim, setting: Setting
) -> Rendered | None:
    """`whole` holds all that the `groups` compute and store. None if that is too much for one kernel."""
    kernel, calls, tasks = Kernel(whole, setting), list[KernelCall](), 0
    cores = min(setting.target.cores, _LOOP_WORKERS if groups[0].loop else _WORKERS)
    distinct = {step.name: step for step in steps}
    # In a loop a value has several names, so there any step may read what the one before it has written.
    starts = range(len(steps)) if groups[0].loop else stage_starts(groups, steps)
    for step, start in zip(steps, starts, strict=True):
        pointers = "".join(f"{'sizes' if x is None else kernel.pointer(x)}, 0, " for x in step.arguments)
        workers = min(hint(step.groups), cores) if isinstance(step.groups, int) or groups[0].loop else cores
        waits_for = calls[start].first if start < len(calls) else tasks
        calls.append(KernelCall(list(distinct).index(step.name), pointers, tasks, waits_for, workers))
        tasks += workers
    work = sum(hint(x.op.flops(x.spec, *(source.spec for source in x.inputs))) for x in whole.nodes)
    if len(kernel.arguments) > TENSORS or iterations * max(work, tasks * _LONGEST // 2**31) >= _LONGEST:
        return None
    if any(None in step.arguments for step in steps):
        kernel.used_sizes.update(setting.sizes[:1])
    functions = (step.as_function().replace("$name", f"$name_{n}") for n, step in enumerate(distinct.values()))
    variables = {"steps": calls, "per_iteration": tasks, "iterations": iterations, "counters": kernel.pointer(COUNTERS)}
    return kernel.render("cpu/relay", max(x.workers for x in calls), 1, functions="\n".join(functions), **variables)
