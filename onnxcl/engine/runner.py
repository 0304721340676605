"""Running a model stage by stage, with the host's work in between."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any

from onnxcl.engine.archive import Archive, Compiled
from onnxcl.engine.donation import donated, donation
from onnxcl.engine.engine import Engine
from onnxcl.engine.planner import Call, OnFallback, Planner, Variant
from onnxcl.engine.source import Fallen, Source
from onnxcl.engine.values import Tensors, detached, for_reuse, on_host
from onnxcl.errors import DeviceError, InputError, ModelError, UnsupportedError

# It imports onnx, which a start from stored plans does without.
if TYPE_CHECKING:
    from onnxcl.importer.model import Model

_FEW_RESULTS = 2**16  # elements


class Runner:
    """Runs a model, or one of its subgraphs."""

    def __init__(self, source: Source, engine: Engine, on_fallback: OnFallback) -> None:
        self.source, self.context, self._engine, self._on_fallback = source, engine.context, engine, on_fallback
        self._wanted, self._has_run = source.outputs, False
        self._defaults: dict[str, Any] = {}  # the initializers that drivers have read
        self._bodies: dict[tuple[int, str], Runner] = {}  # by node and attribute
        self._planner = Planner(source, engine, on_fallback)

    @property
    def model(self) -> Model:
        return self.source.model

    def unjoined(self) -> Runner:
        """A runner whose every kernel has a launch of its own, and so can be timed."""
        target = self._engine.target
        target = replace(target, options=replace(target.options, relays=False, bundles=False))
        return Runner(self.source, self._engine.for_target(target), self._on_fallback)

    def stages(self) -> list[tuple[Archive, Compiled]]:
        """What has been compiled so far, in subgraphs too."""
        return self._planner.stages() + [stage for runner in list(self._bodies.values()) for stage in runner.stages()]

    def close(self) -> None:
        """Drop the plans now, since lowering leaves cycles that would keep them until the next garbage collection."""
        if self.context.process != os.getpid():  # a fork may have left the lock taken
            return
        self._planner.clear()
        self._defaults = {}
        for runner in list(self._bodies.values()):
            runner.close()

    @property
    def kernels_built(self) -> int:
        return self._planner.kernels_built + sum(runner.kernels_built for runner in list(self._bodies.values()))

    def run(
        self, feed: Mapping[str, Any], *, to_host: bool, repeats: int = 0, may_wait: bool = False
    ) -> tuple[dict[str, Any], list[Call]]:
        """The model's outputs, and the calls that made them, those in subgraphs included.

        Only outputs of the last stage surely heed `to_host`. With `repeats`, each stage is also timed that often.
        `may_wait` says that the caller has waited for the device, or soon will, so that an upload may do so too.
        """
        if self._has_run:
            values, calls = self._run_stages(feed, to_host, repeats, may_wait)
        else:
            with self._engine.building():
                values, calls = self._run_stages(feed, to_host, repeats, may_wait)
            self._has_run = True
        return {name: values[name] if name in values else self.model.initializer(name) for name in self._wanted}, calls

    def _run_stages(
        self, feed: Mapping[str, Any], to_host: bool, repeats: int, may_wait: bool
    ) -> tuple[dict[str, Any], list[Call]]:
        calls: list[Call] = []
        values, is_done = dict(feed), False
        while not is_done:
            call = self._planner.select(values, calls)
            if repeats:
                call = call._replace(seconds=call.variant.executable.time(call.frame, values, repeats))
            calls.append(call)
            variant, is_done = call.variant, call.variant.is_last
            is_read = is_done or self._is_brief(call)
            if to_host and is_read and (not variant.tasks or int not in map(type, variant.tasks)):
                values.update(variant.executable.run(call.frame, values))
            else:
                values.update(variant.executable.execute(call.frame, values, may_wait=may_wait or to_host))
            values.update(call.known)
            for task in variant.tasks:
                if isinstance(task, int):
                    values.update(self._drive(task, variant, values, calls, repeats, to_host))
                else:
                    values.update(task.run({name: on_host(values[name]) for name in task.reads if name in values}))
            if not is_done:
                values = {name: values[name] for name in variant.live}
        return values, calls

    def _is_brief(self, call: Call) -> bool:
        """Whether a stage's results are quicker to pass on through the host, which will wait for them anyway."""
        if not self.context.shares_memory or call.variant.executable.plan.in_place:
            return False
        return sum(map(math.prod, call.frame.shapes)) <= _FEW_RESULTS

    def _drive(
        self, number: int, variant: Variant, values: Mapping[str, Any], calls: list[Call], repeats: int, to_host: bool
    ) -> dict[str, Any]:
        from onnxcl.engine.drivers import Body, drive

        model, node, device = self.model, self.model.nodes[number], self.context.device
        is_branch = node.op_type == "If"  # which runs once, and only after its condition has been read
        is_on_host = to_host and self.context.shares_memory  # which then costs no copy
        fresh: set[int] = set()  # a branch's results that come straight from its kernels

        def bound(attribute: str, body: Model) -> Body:
            runner = self._body(number, attribute)

            @cache
            def captured() -> dict[str, Any]:
                given = {name: values[name] for name in body.captured if name in values}
                if not is_branch:
                    return {name: for_reuse(x, device) for name, x in given.items()}
                others = (model.reads[other] for other in variant.hosted if other != number)
                return given | donation(donated(values).difference(variant.live, *others).intersection(given))

            def run(*inputs: Any) -> list[Any]:
                feed = captured() | body.bind(inputs)
                results, inner = runner.run(feed, to_host=is_on_host, repeats=repeats, may_wait=is_branch)
                calls.extend(inner)
                if is_branch and len(inner) == 1 and not inner[0].variant.tasks:
                    fresh.update(id(results[name]) for name in runner.source.computed)
                return [results[value.name] for value in body.outputs]

            def run_with(more: dict[str, Any], *inputs: Any) -> dict[str, Any]:
                results, inner = runner._run_stages(captured() | body.bind(inputs) | more, False, repeats, False)
                calls.extend(inner)
                return results

            return Body(body, run, run_with)

        def fall_back(reason: str) -> None:
            self._on_fallback([Fallen.of(model, number, reason)])
            variant.fallback[number] = reason

        defaults = self._defaults
        for name in node.input:
            if name and name not in values and name not in defaults:
                defaults[name] = for_reuse(model.initializer(name), device)
        inputs = [values[name] if name in values else defaults.get(name) for name in node.input]
        bodies = {name: bound(name, body) for name, body in model.bodies.get(number, {}).items()}
        try:
            results = drive(node, model.opset, inputs, Tensors(device, fall_back), bodies)
        except (ModelError, InputError, UnsupportedError, DeviceError) as error:
            raise model.blame(number, error) from None
        # A driver may hand on an input or a weight, but the model's results are the caller's to keep.
        is_own = [id(x) in fresh and sum(x is other for other in results) == 1 for x in results]
        return {
            name: detached(x) if model.place is None and name in self._wanted and not own else x
            for name, x, own in zip(node.output, results, is_own, strict=False)
            if name
        }

    def _body(self, number: int, attribute: str) -> Runner:
        if (runner := self._bodies.get((number, attribute))) is None:
            runner = Runner(self.source.body(number, attribute), self._engine, self._on_fallback)
            runner = self._bodies.setdefault((number, attribute), runner)
        return runner
