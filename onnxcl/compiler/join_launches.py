"""Render the groups, with those that take less time than a launch joined into one where the device allows that."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from onnxcl.codegen.attention import Attend
from onnxcl.codegen.contraction import Contract
from onnxcl.codegen.group import Group, Setting
from onnxcl.codegen.kernel import Argument, Rendered, Workspace
from onnxcl.codegen.relay import render_bundle, render_relay
from onnxcl.codegen.render import Renderer
from onnxcl.codegen.tile_rules import RELAY_LOCAL_BYTES, RELAY_SIZES, is_brief
from onnxcl.codegen.whole_loop import COUNTERS, render_whole_loop
from onnxcl.compiler.fuse import TENSORS
from onnxcl.graph.dims import Dim, hint
from onnxcl.graph.primitives import Reduce, Spec
from onnxcl.graph.recurrence import Iteration
from onnxcl.graph.tensor import Tensor, constant
from onnxcl.graph.views import Broadcast
from onnxcl.plan.target import Target

_SHORT_TURN = 2**24  # operations; beyond that, launches are a small part of a turn
_RELAY_ITEMS = 768  # for each core: two rounds of the work-groups that it holds at once
_RELAY_BYTES = 2**16  # likewise, of traffic
_SUMMARIES = 3  # times both, for the first step of a long sum, since a tiny second step follows
# Each tensor adds to the time that a launch takes the host. So the first relay is short, and gets the device started.
_RELAY_TENSORS = (16, 32, 48, 64, 96, 128)


class Step(NamedTuple):
    group: Group
    kernel: Rendered
    iterations: Dim = 1  # how often its work is done


def join_launches(groups: list[Group], setting: Setting) -> Iterator[Step]:
    render, target = Renderer(setting), setting.target
    relays = _Relays(setting)
    for loop, run in groupby(groups, lambda group: group.loop):
        steps = [Step(group, render(group), loop.iterations if loop else 1) for group in run]
        if loop and target.is_processor and target.backend == "cpu" and target.options.fuse:
            yield from _whole_loop(steps, loop, render, setting)
        elif loop or target.backend != "gpu":
            yield from steps
        else:
            steps = list(relays.join(steps)) if target.has_relays else steps
            yield from _bundled(steps, setting) if target.has_bundles else steps


def flops(group: Group) -> Dim:
    return sum(x.op.flops(x.spec, *(source.spec for source in x.inputs)) for x in group.nodes)


def traffic(kernel: Rendered, setting: Setting) -> Dim:
    return sum(x.size * setting.storage(x).item_bytes for x in kernel.arguments if isinstance(x, Tensor))


def _together(steps: list[Step]) -> Group:
    return Group(
        nodes={x for step in steps for x in step.group.nodes}, outputs=[x for step in steps for x in step.group.outputs]
    )


def _whole_loop(steps: list[Step], loop: Iteration, render: Renderer, setting: Setting) -> list[Step]:
    if hint(sum(flops(step.group) for step in steps)) > _SHORT_TURN:
        return steps
    zero, whole = constant(0, "uint32"), _together(steps)
    counters = Tensor(Broadcast((COUNTERS,)), (zero,), Spec((COUNTERS,), zero.dtype), ())
    clear = Group(nodes={counters}, outputs=[counters])
    whole.outputs.insert(0, counters)
    kernel = render_whole_loop([step.kernel for step in steps], whole, loop.iterations, counters, setting)
    return [Step(clear, render(clear)), Step(whole, kernel, loop.iterations)] if kernel else steps


def _bundled(steps: list[Step], setting: Setting) -> Iterator[Step]:
    """Each step moves up to the latest launch of its form, if all that it reads is written before that one."""
    bundles: list[list[Step]] = []
    latest: dict[Hashable, int] = {}
    written: dict[Argument | None, int] = {}
    for step in steps:
        form, arguments = _form(step, setting.target), step.kernel.arguments
        place = latest.get(form, -1) if form is not None else -1
        is_ready = place > max((written.get(x, -1) for x in arguments), default=-1)
        if (
            not is_ready
            or len({*arguments, *(x for other in bundles[place] for x in other.kernel.arguments)}) > TENSORS
        ):
            place = latest[form] = len(bundles)
            bundles.append([])
        bundles[place].append(step)
        written |= dict.fromkeys(step.group.outputs, place)
    for bundle in bundles:
        if len(bundle) == 1:
            yield bundle[0]
        else:
            # The longest work-groups start first, and short ones fill the gaps.
            bundle.sort(key=lambda step: -hint(flops(step.group)) / hint(step.kernel.groups))
            groups, kernels, whole = [x.group for x in bundle], [x.kernel for x in bundle], _together(bundle)
            yield Step(whole, render_bundle(groups, kernels, whole, setting))


def _form(step: Step, target: Target) -> Hashable | None:
    """Equal for kernels that ask about as much of a core, so that none slows another. None if it must stay alone."""
    if any(isinstance(x, Workspace) for x in step.kernel.arguments):
        return None
    if "barrier(" in step.kernel.source and not target.bundles_barriers:
        return None
    if step.group.in_crowd:
        return step.kernel.group_size, "crowd"
    ops = [x.op for x in step.group.anchors if not isinstance(x.op, Reduce)]
    anchors = tuple((op.tile, op.problem.operands) if isinstance(op, Contract) else type(op).__name__ for op in ops)
    return step.kernel.group_size, anchors


class _Relays:
    """A relay's work-groups have one size. Its products decide that, and its other kernels are made to fit."""

    def __init__(self, setting: Setting) -> None:
        self._setting, self._launches = setting, 0
        self._narrower = Renderer(replace(setting, target=replace(setting.target, group_size=min(RELAY_SIZES))))

    def join(self, steps: list[Step]) -> Iterator[Step]:
        run, tensors, size = list[Step](), set[Argument | None](), None
        for step in steps:
            is_short, wanted = self._is_short(step), _fixed_size(step)
            room = _RELAY_TENSORS[min(self._launches, len(_RELAY_TENSORS) - 1)]
            fits = len(tensors.union(step.kernel.arguments)) <= room and (size or wanted) == (wanted or size)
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

    def _is_short(self, step: Step) -> bool:
        kernel, target = step.kernel, self._setting.target
        if kernel.group_size not in RELAY_SIZES or kernel.local_bytes > min(RELAY_LOCAL_BYTES, target.local_bytes - 32):
            return False
        if step.group.in_crowd:
            return False
        cores = target.cores * (_SUMMARIES if _is_summary(step.group) else 1)
        if hint(kernel.groups) * kernel.group_size > _RELAY_ITEMS * cores:
            return False
        if product := next((x.op for x in step.group.anchors if isinstance(x.op, Contract)), None):
            return is_brief(product.tile, product.problem, target)
        return hint(traffic(kernel, self._setting)) <= _RELAY_BYTES * cores

    def _relay(self, run: list[Step], size: int | None) -> Step:
        self._launches += 1
        if len(run) == 1:
            return run[0]
        size = size or min(step.kernel.group_size for step in run)
        kernels = [step.kernel if step.kernel.group_size == size else self._narrower(step.group) for step in run]
        whole = _together(run)
        return Step(whole, render_relay([step.group for step in run], kernels, whole, self._setting))


def _is_summary(group: Group) -> bool:
    terms = max((hint(x.inputs[0].size) for x in group.anchors if isinstance(x.op, Reduce)), default=0)
    return all(hint(x.size) * 128 <= terms for x in group.outputs)


def _fixed_size(step: Step) -> int | None:
    """None if its work-groups may have any of a relay's sizes."""
    is_tiled = any(isinstance(x.op, Contract | Attend) for x in step.group.anchors)
    return step.kernel.group_size if is_tiled or step.kernel.group_size == min(RELAY_SIZES) else None
