"""Which of a CPU's kernels share a launch, and which of those launches share their code."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

from onnxcl.codegen.cpu_relay import OWN_ARGUMENTS, most_steps, render_cpu_relay, with_steps
from onnxcl.codegen.group import Group, Setting
from onnxcl.codegen.kernel import Argument, Rendered
from onnxcl.compiler.rendered_groups import RenderedGroup, flops, together, traffic
from onnxcl.graph.contractions import AttendInParts
from onnxcl.graph.dims import Dim, hint

_SHORT_ITERATION = 2**24  # operations; beyond that, launches are a small part of an iteration
_LONGEST_LOOP = 2**36  # operations, since Ctrl-C cannot end a launch. The tasks must also be fewer than 2³¹
_LEAST_STEPS = 12  # of a plan; a shorter one keeps its kernels apart, for other plans to use
_SHORT_STEP, _LONGEST = 2**29, 2**33  # operations, for each two cores: some milliseconds, and some tens
_BYTE = 8  # operations that take as long as a byte of traffic
_FUNCTIONS = 16  # that a launch adds to the code, so that several cores can build it


def relayed_loop(steps: list[RenderedGroup], iterations: Dim, setting: Setting) -> list[RenderedGroup]:
    """All of its iterations in one launch, or else each as any other series of kernels."""
    work = hint(sum(flops(step.group) for step in steps))
    if (
        work > _SHORT_ITERATION
        or len(_arguments(steps)) > _room(setting)
        or len(steps) > most_steps(setting.target.cores)
    ):
        return relayed(steps, setting)
    if iterations * max(work, len(steps) * 8 * _LONGEST_LOOP // 2**31) >= _LONGEST_LOOP:
        return steps
    return list(_launches([steps], iterations, setting))


def suits_relays(groups: list[Group], setting: Setting) -> bool:
    """Sizes that may grow without a bound would make a launch too long to interrupt. A decoder's cache has one."""
    if setting.target.options.relays is not None:
        return setting.target.options.relays
    is_token = any(isinstance(x.op, AttendInParts) for group in groups for x in group.anchors)
    return len(groups) >= _LEAST_STEPS and (is_token or not setting.sizes)


def relayed(steps: list[RenderedGroup], setting: Setting) -> list[RenderedGroup]:
    if not suits_relays([step.group for step in steps], setting):
        return steps
    return list(_launches(list(_runs(steps, setting)), None, setting))


def _runs(steps: list[RenderedGroup], setting: Setting) -> Iterator[list[RenderedGroup]]:
    """Each fits one launch. A long step is a run of its own."""
    scale, seen = max(setting.target.cores // 2, 1), set[str]()
    # An even number of equal kernels, so that two builders end together.
    distinct = len({step.kernel.name for step in steps})
    most = _FUNCTIONS if distinct <= _FUNCTIONS else math.ceil(distinct / 2 / math.ceil(distinct / 2 / _FUNCTIONS))

    def work(step: RenderedGroup) -> int:
        return hint(flops(step.group) + _BYTE * traffic(step.kernel, setting)) // scale

    for is_short, alike in groupby(steps, lambda step: work(step) <= _SHORT_STEP):
        run, arguments, fresh, total = list[RenderedGroup](), set[Argument | None](), 0, 0
        for step in alike:
            is_fresh = step.kernel.name not in seen
            is_full = len(arguments.union(step.kernel.arguments)) > _room(setting) or total > _LONGEST
            is_full |= len(run) >= most_steps(setting.target.cores)
            if run and (is_full or not is_short or (is_fresh and fresh >= most)):
                yield run
                run, arguments, fresh, total = [], set(), 0, 0
            run.append(step)
            arguments.update(step.kernel.arguments)
            seen.add(step.kernel.name)
            fresh, total = fresh + is_fresh, total + work(step)
        yield run


def _launches(runs: list[list[RenderedGroup]], iterations: Dim | None, setting: Setting) -> Iterator[RenderedGroup]:
    """A run shares the kernel of earlier ones if that has most of its functions, so that few are built twice.

    With `iterations`, a launch repeats its steps itself.
    """
    outer = runs[0][0].group.loop if iterations is None else None  # the loop that repeats the launches
    families: list[dict[str, Rendered]] = []
    members: dict[int, int] = {}
    for number, run in enumerate(runs):
        if len(run) > 1 or iterations is not None:
            own = {step.kernel.name: step.kernel for step in run}
            shared = [len(own.keys() & family.keys()) for family in families]
            if 3 * max(shared, default=0) < len(own):
                families.append({})
                shared.append(len(own))
            members[number] = shared.index(max(shared))
            families[members[number]].update(own)
    kernels = []
    for place, family in enumerate(families):
        most = max(len(_arguments(runs[number])) for number, own in members.items() if own == place)
        kernels.append(render_cpu_relay(list(family.values()), most, iterations, outer, setting))
    for number, run in enumerate(runs):
        if number not in members:
            yield run[0]
            continue
        kernel, functions = kernels[members[number]], list(families[members[number]].values())
        groups, steps = [x.group for x in run], [x.kernel for x in run]
        kernel = with_steps(kernel, functions, groups, steps, setting.target.cores, repeats=iterations is not None)
        yield RenderedGroup(replace(together(run), loop=outer), kernel, run[0].iterations)


def _arguments(steps: list[RenderedGroup]) -> set[Argument | None]:
    return {x for step in steps for x in step.kernel.arguments}


def _room(setting: Setting) -> int:
    return setting.target.most_tensors - OWN_ARGUMENTS
