"""Several kernels as one launch, for a GPU that finishes each before the host has queued the next.

A relay is a persistent kernel, whose steps wait for each other. A bundle is a horizontal fusion of independent steps.
"""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from onnxcl.codegen.group import Group, Setting
from onnxcl.codegen.kernel import COUNTERS, Argument, Kernel, Rendered, Workspace
from onnxcl.graph.dims import Dim, hint
from onnxcl.graph.primitives import Gather
from onnxcl.graph.tensor import Tensor
from onnxcl.plan.plan import SPLIT_TILES


class Kind(NamedTuple):
    """The steps that are one kernel. Each text is an expression that picks the value for the step that is running."""

    steps: list[int]
    groups: Dim
    first: str  # of its tasks
    needs: str  # how many tasks must have finished
    pointers: list[str]
    weights: list[tuple[str, int]]  # with their bytes: what it can fetch into the cache while it waits


def render_relay(groups: Sequence[Group], steps: Sequence[Rendered], whole: Group, setting: Setting) -> Rendered:
    """`whole` holds all that the `groups` compute and store. Their `steps` have work-groups of one size."""
    kernel = Kernel(whole, setting)
    variables = _dispatch(kernel, groups, steps, setting, is_bundled=False)
    first_counter = f"{kernel.pointer(COUNTERS)} + {SPLIT_TILES}"
    return kernel.render("gpu/relay", variables["tasks"], variables["size"], first_counter=first_counter, **variables)


def render_bundle(groups: Sequence[Group], steps: Sequence[Rendered], whole: Group, setting: Setting) -> Rendered:
    """Likewise, where no step uses what another writes."""
    assert not any(stage_starts(groups, steps)), "a bundle's steps must be independent"
    kernel = Kernel(whole, setting)
    variables = _dispatch(kernel, groups, steps, setting, is_bundled=True)
    return kernel.render("gpu/bundle", variables["tasks"], variables["size"], **variables)


def _dispatch(
    kernel: Kernel, groups: Sequence[Group], steps: Sequence[Rendered], setting: Setting, *, is_bundled: bool
) -> dict[str, Any]:
    """What a template needs to get from the number of a task to its step's function and arguments."""
    *firsts, tasks = accumulate((step.groups for step in steps), initial=0)
    needs = [firsts[number] for number in stage_starts(groups, steps)]
    alike: dict[tuple[str, str], list[int]] = {}
    for number, step in enumerate(steps):
        alike.setdefault((step.name, str(step.groups)), []).append(number)
    if any(None in step.arguments for step in steps):
        kernel.used_sizes.update(setting.sizes[:1])

    def kind(numbers: list[int]) -> Kind:
        def pick(texts: Iterable[str]) -> str:
            *others, (_, last) = zip(numbers, texts, strict=True)
            return "".join(f"step == {number} ? {text} : " for number, text in others if text != last) + last

        given = list(zip(*(steps[number].arguments for number in numbers), strict=True))
        pointers = [pick("sizes" if x is None else kernel.pointer(x) for x in column) for column in given]
        reads_all = not any(isinstance(x.op, Gather) for x in groups[numbers[0]].nodes)
        weights = [
            (pointer, size)
            for pointer, column in zip(pointers, given, strict=True)
            if reads_all and (size := min(_constant_bytes(x, setting) for x in column))
        ]
        first, needed = (pick(kernel.text(counts[number]) for number in numbers) for counts in (firsts, needs))
        return Kind(numbers, steps[numbers[0]].groups, first, needed, pointers, weights)

    kinds = list(map(kind, alike.values()))
    functions = (steps[x.steps[0]].as_function(is_bundled=is_bundled) for x in kinds)
    return {
        "functions": "\n".join(text.replace("$name", f"$name_{n}") for n, text in enumerate(functions)),
        "is_bundled": is_bundled,
        "kinds": kinds,
        "firsts": firsts,
        "tasks": tasks,
        "size": steps[0].group_size,
        "sub_group_size": max(step.sub_group_size for step in steps),
        "local_bytes": max(step.local_bytes for step in steps),
    }


def stage_starts(groups: Sequence[Group], steps: Sequence[Rendered]) -> list[int]:
    """For each step, the first of the neighbours that it may run beside, as none uses what another writes."""
    starts, written, used = list[int](), set[Argument | None](), set[Argument | None]()
    for number, (group, step) in enumerate(zip(groups, steps, strict=True)):
        is_first = not starts or not written.isdisjoint(step.arguments) or not used.isdisjoint(group.overwrites)
        starts.append(number if is_first else starts[-1])
        written, used = (set(), set()) if is_first else (written, used)
        used.update(step.arguments)
        written.update(group.outputs, (x for x in step.arguments if isinstance(x, Workspace)))
    return starts


def _constant_bytes(x: Argument | None, setting: Setting) -> int:
    return hint(x.size) * setting.storage(x).item_bytes if isinstance(x, Tensor) and x.value is not None else 0
