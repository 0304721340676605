"""Render the groups, with those that take less time than a launch joined into one where the device allows that."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from itertools import groupby

from onnxcl.codegen.cost_model import is_brief
from onnxcl.codegen.group import Group, Setting
from onnxcl.codegen.kernel import Argument, Rendered, Workspace
from onnxcl.codegen.relay import render_bundle, render_relay
from onnxcl.codegen.render import Renderer
from onnxcl.compiler.cpu_relays import relayed, relayed_loop, suits_relays
from onnxcl.compiler.fuse import TENSORS
from onnxcl.compiler.rendered_groups import RenderedGroup, flops, together, traffic
from onnxcl.graph.contractions import Attend, AttendInParts, Contract, MatrixVector
from onnxcl.graph.dims import hint
from onnxcl.graph.primitives import Reduce
from onnxcl.graph.quantized import Dequantize
from onnxcl.plan.target import Target

_SUMMARIES = 3  # times a relay's limits, for the first step of a long sum, since a tiny second step follows
_TASK_BYTES = 32  # of local memory, through which a relay's work-group learns its task
# Each tensor adds to the time that a launch takes the host. So the first relay is short, and gets the device started.
_RELAY_TENSORS = (16, 32, 48, 64, 96, 128)


def join_launches(
    groups: list[Group], setting: Setting, on_alone: Callable[[Rendered], object]
) -> Iterator[RenderedGroup]:
    """On a CPU, `on_alone` gets each kernel that no relay will take as soon as it is rendered."""
    render, target = Renderer(setting), setting.target
    relays = _Relays(setting)
    for loop, run in groupby(groups, lambda group: group.loop):
        members, steps = list(run), list[RenderedGroup]()
        are_alone = target.backend == "cpu" and not loop and not suits_relays(members, setting)
        for group in members:
            steps.append(RenderedGroup(group, render(group), loop.iterations if loop else 1))
            if are_alone:
                on_alone(steps[-1].kernel)
        if target.is_processor and target.backend == "cpu" and target.options.fuse:
            yield from relayed_loop(steps, loop.iterations, setting) if loop else relayed(steps, setting)
        elif loop or target.backend != "gpu":
            yield from steps
        else:
            steps = list(relays.join(steps)) if target.has_relays else steps
            yield from _bundled(steps, setting) if target.has_bundles else steps


def _bundled(steps: list[RenderedGroup], setting: Setting) -> Iterator[RenderedGroup]:
    """Each step moves up to the latest launch of its form, if all that it reads is written before that one, and all
    that it overwrites is read."""
    bundles: list[list[RenderedGroup]] = []
    latest: dict[Hashable, int] = {}
    written: dict[Argument | None, int] = {}
    read: dict[Argument | None, int] = {}
    for step in steps:
        form, arguments = _form(step, setting.target), step.kernel.arguments
        place = latest.get(form, -1) if form is not None else -1
        is_ready = place > max((written.get(x, -1) for x in arguments), default=-1)
        is_ready &= all(place > read.get(x, -1) for x in step.group.overwrites)
        if not is_ready or len(set(arguments).union(*(other.kernel.arguments for other in bundles[place]))) > TENSORS:
            place = latest[form] = len(bundles)
            bundles.append([])
        bundles[place].append(step)
        written |= dict.fromkeys(step.group.outputs, place)
        read |= {x: max(place, read.get(x, -1)) for x in arguments}
    for bundle in bundles:
        if len(bundle) == 1:
            yield bundle[0]
        else:
            # The longest work-groups start first, and short ones fill the gaps.
            bundle.sort(key=lambda step: -hint(flops(step.group)) / hint(step.kernel.groups))
            groups, kernels, whole = [x.group for x in bundle], [x.kernel for x in bundle], together(bundle)
            yield RenderedGroup(whole, render_bundle(groups, kernels, whole, setting))


def _form(step: RenderedGroup, target: Target) -> Hashable | None:
    """Equal for kernels that ask about as much of a core, so that none slows another. None if it must stay alone."""
    if any(isinstance(x, Workspace) for x in step.kernel.arguments):
        return None
    if any(isinstance(x.op, Dequantize) for x in step.group.nodes) and not step.group.anchors:
        return None  # unpacked weights would be made early, and all be alive at once
    # Some compilers that fail at barriers in branches also spill a product that is in one.
    if (step.kernel.has_barrier or step.group.product) and not target.bundles_barriers:
        return None
    if step.group.is_grouped:
        return step.kernel.group_size, "grouped"
    ops = [x.op for x in step.group.anchors if not isinstance(x.op, Reduce)]
    if ops and target.spills_in_functions:  # only plain loops have no arrays
        return None
    anchors = tuple((op.tile, op.problem.operands) if isinstance(op, Contract) else type(op).__name__ for op in ops)
    return step.kernel.group_size, anchors


class _Relays:
    """A relay's work-groups have one size. Its products decide that, and its other kernels are made to fit."""

    def __init__(self, setting: Setting) -> None:
        self._setting, self._launches = setting, 0
        self._limits = setting.target.gpu_costs.relays
        self._sizes = self._limits.unit_items, self._limits.fma_items
        self._narrower = Renderer(replace(setting, target=replace(setting.target, group_size=min(self._sizes))))

    def join(self, steps: list[RenderedGroup]) -> Iterator[RenderedGroup]:
        run, tensors, size = list[RenderedGroup](), set[Argument | None](), None
        for step in steps:
            is_short, wanted = self._is_short(step), self._fixed_size(step)
            room = _RELAY_TENSORS[min(self._launches, len(_RELAY_TENSORS) - 1)]
            is_alike = size is None or wanted in (None, size)
            fits = is_alike and len(tensors.union(step.kernel.arguments)) <= room
            if run and not (is_short and fits):
                yield self._relay(run, size)
                run, tensors, size = [], set(), None
            if is_short:
                run, size = [*run, step], size or wanted
                tensors.update(step.kernel.arguments)
            else:
                self._launches += 1
                yield step
        if run:
            yield self._relay(run, size)

    def _is_short(self, step: RenderedGroup) -> bool:
        kernel, target = step.kernel, self._setting.target
        local_bytes = min(self._limits.local_bytes, target.local_bytes - _TASK_BYTES)
        if kernel.group_size not in self._sizes or kernel.local_bytes > local_bytes or step.group.is_grouped:
            return False
        if any(isinstance(x.op, MatrixVector | AttendInParts) for x in step.group.anchors):
            return True  # however long it is, its weights then arrive while the step before it ends
        cores = target.cores * (_SUMMARIES if _is_summary(step.group) else 1)
        if hint(kernel.groups) * kernel.group_size > self._limits.items_per_core * cores:
            return False
        if product := step.group.product:
            return is_brief(product.tile, product.problem, target)
        return hint(traffic(kernel, self._setting)) <= self._limits.bytes_per_core * cores

    def _fixed_size(self, step: RenderedGroup) -> int | None:
        """None if its work-groups may have any of a relay's sizes."""
        is_tiled = any(isinstance(x.op, Contract | MatrixVector | Attend) for x in step.group.anchors)
        return step.kernel.group_size if is_tiled or step.kernel.group_size == min(self._sizes) else None

    def _relay(self, run: list[RenderedGroup], size: int | None) -> RenderedGroup:
        self._launches += 1
        if len(run) == 1:
            return run[0]
        size = size or min(step.kernel.group_size for step in run)
        kernels = [step.kernel if step.kernel.group_size == size else self._narrower(step.group) for step in run]
        whole = together(run)
        return RenderedGroup(whole, render_relay([step.group for step in run], kernels, whole, self._setting))


def _is_summary(group: Group) -> bool:
    terms = max((hint(x.inputs[0].size) for x in group.anchors if isinstance(x.op, Reduce)), default=0)
    return all(hint(x.size) * 128 <= terms for x in group.outputs)
