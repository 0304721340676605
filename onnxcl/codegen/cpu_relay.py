"""Short kernels as one launch, for a CPU, whose threads take longer to wake than such a kernel to run."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from onnxcl.codegen.group import Group, Setting
from onnxcl.codegen.kernel import COUNTERS, Argument, Bytes, Kernel, Rendered
from onnxcl.codegen.relay import stage_starts
from onnxcl.graph.dims import Dim, hint
from onnxcl.graph.recurrence import Iteration
from onnxcl.graph.tensor import constant
from onnxcl.plan.plan import SPLIT_TILES

OWN_ARGUMENTS = 3  # the table of steps, the counters, and the sizes
_LOOP_WORKERS = 8  # more would only wait for each other
_TASKS_PER_CORE = 4  # of a step that has that many, so that a core that falls behind is not waited for
_PATIENCE = 2**21  # looks at a counter: about a millisecond


def most_steps(cores: int) -> int:
    """Of one launch, since each task has a counter."""
    return SPLIT_TILES // (cores * _TASKS_PER_CORE)


def render_cpu_relay(
    functions: Sequence[Rendered], arguments: int, iterations: Dim | None, loop: Iteration | None, setting: Setting
) -> Rendered:
    """The kernel of all relays that call some of these functions, with at most that many arguments among them.

    It runs all the `iterations` of a loop, or is launched in each one of `loop`.
    """
    kernel = Kernel(Group(loop=loop), setting)
    return kernel.render(
        "cpu/relay",
        1,
        1,
        functions="\n".join(x.as_function().replace("$name", f"$name_{n}") for n, x in enumerate(functions)),
        signatures=[list(map(kernel.c_type, function.arguments)) for function in functions],
        pointers=[kernel.pointer(Bytes()) for _ in range(arguments + 2)],
        iterations=1 if iterations is None else iterations,
        in_loop=loop is not None,
        patience=_PATIENCE,
    )


def with_steps(
    relay: Rendered,
    functions: Sequence[Rendered],
    groups: Sequence[Group],
    steps: Sequence[Rendered],
    cores: int,
    *,
    repeats: bool,
) -> Rendered:
    """One launch of that kernel, which `repeats` the steps if it runs a whole loop."""
    given = list(dict.fromkeys(x for step in steps for x in step.arguments))
    numbers, places = {x.name: n for n, x in enumerate(functions)}, {x: n for n, x in enumerate(given, 2)}
    is_loop = groups[0].loop is not None
    # In a loop a value has several names, so there any step may read what the one before it has written.
    starts = range(len(steps)) if is_loop else stage_starts(groups, steps)
    firsts, rows, widest = [0], list[int](), 1
    for step, start in zip(steps, starts, strict=True):
        workers = _workers(step, cores, repeats)
        rows += [firsts[-1], workers, firsts[start], numbers[step.name], 5 + len(step.arguments)]
        rows += [places[x] for x in step.arguments]
        firsts.append(firsts[-1] + workers)
        widest = max(widest, min(workers, cores))
    table = constant(np.array([firsts[-1], *rows], np.uint32))
    room = sum(x is not None for x in relay.arguments) - 2
    arguments = (table, COUNTERS, *given, *[table] * (room - len(given)), *relay.arguments[room + 2 :])
    stages: dict[int, list[Argument | None]] = {0: [table, COUNTERS]}
    for step, start in zip(steps, starts, strict=True):
        stages.setdefault(0 if repeats else start, []).extend(step.arguments)
    return replace(relay, arguments=arguments, groups=widest, stages=tuple(stages.values()), in_bytes=room + 2)


def _workers(step: Rendered, cores: int, repeats: bool) -> int:
    groups = hint(step.groups)
    if repeats:
        return min(groups, cores, _LOOP_WORKERS)
    if groups >= cores * _TASKS_PER_CORE**2:
        return cores * _TASKS_PER_CORE
    return min(groups, cores) if isinstance(step.groups, int) else cores
