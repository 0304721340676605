"""Why results differ from onnxruntime's: a wrong node, a wrong fusion, or rounding that the model magnifies."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import onnx

from onnxcl.errors import Error
from onnxcl.importer.model import Model
from onnxcl.tools.check.branches import with_branches_taken
from onnxcl.tools.check.comparison import compare
from onnxcl.tools.check.node_cases import NodeCase, as_model, cut_short, node_cases, sample_of
from onnxcl.tools.check.reference import Reference
from onnxcl.tools.check.sensitivity import ROUNDINGS, Spread, rounded, spread_of
from onnxcl.tools.check.tolerance import choose_tolerance

Values: TypeAlias = dict[str, Any]
_MOST_CASES, _MOST_BYTES = 100, 2**28  # that are checked in one compilation


class Diagnosis:
    """Walks through the nodes behind `outputs` in onnxruntime, and runs each on the device from the same inputs."""

    def __init__(
        self,
        model: Model,
        feed: Mapping[str, Any],
        outputs: Sequence[str],
        run_on_device: Callable[[onnx.ModelProto, Values], Values],
        precision: str,
    ) -> None:
        self._feed, self._on_device, self._precision = dict(feed), run_on_device, precision
        self.model = model  # in which nodes are numbered
        self._tolerance = choose_tolerance(model.proto, precision)
        self.spreads: dict[str, Spread] = {}  # how far rounding moves each of onnxruntime's own values
        self.wrong_node: int | None = None
        self.is_every_node_right = False
        with suppress(Error):  # only a diagnosis: the mismatch is reported with or without it
            self.model = with_branches_taken(model, feed)
            self._walk(node_cases(self.model, outputs, feed))

    def is_rounding(self, name: str, actual: Any, expected: Any) -> bool:
        return name in self.spreads and self.spreads[name].covers(actual, expected)

    def _walk(self, cases: list[NodeCase]) -> None:
        """Runs the cases in onnxruntime, plainly and under each rounding, and then a group at a time on the device."""
        exact = dict(self._feed)
        by_rounding = {way: {name: rounded(x, way) for name, x in exact.items()} for way in ROUNDINGS}
        data = set(exact)  # the values that are rounded: not sizes, whose arithmetic must stay exact
        last_use = {name: case for case in cases for name in case.inputs}
        group: list[NodeCase] = []
        group_values: Values = {}
        for case in cases:
            run = self._in_onnxruntime(case, exact)
            exact |= run(exact)
            if self.model.nodes[case.number].op_type not in ("Shape", "Size") and not data.isdisjoint(case.inputs):
                data.update(case.outputs)
            for way, values in list(by_rounding.items()):
                try:
                    values |= {name: rounded(x, way) if name in data else x for name, x in run(values).items()}
                except Error:  # a size that depends on data has changed, and no longer fits
                    del by_rounding[way]
            for name in case.outputs:
                self.spreads[name] = spread_of((values[name] for values in by_rounding.values()), exact[name])

            group.append(case)
            group_values |= {name: exact[name] for name in (*case.inputs, *case.outputs)}
            size = sum(getattr(x, "nbytes", 0) for x in group_values.values())
            if len(group) == _MOST_CASES or size > _MOST_BYTES or case is cases[-1]:
                self.wrong_node = self._first_wrong(group, group_values)
                if self.wrong_node is not None:
                    return
                group, group_values = [], {}
            for name in case.inputs:
                if last_use[name] is case:
                    for values in (exact, *by_rounding.values()):
                        del values[name]
        self.is_every_node_right = True

    def _first_wrong(self, cases: list[NodeCase], values: Values) -> int | None:
        feed = {name: values[name] for case in cases for name in case.inputs}
        actual = self._on_device(as_model(self.model, cases, values), feed)
        for case in cases:
            tolerance = choose_tolerance(as_model(self.model, [case], values), self._precision)
            for name, result in zip(case.outputs, case.results, strict=True):
                is_close = not compare(actual[result], values[name], tolerance).problem
                if not is_close and not self._own_spread(case, name, values).covers(actual[result], values[name]):
                    return case.number
        return None

    def _own_spread(self, case: NodeCase, output: str, values: Values) -> Spread:
        """One node may be ill-conditioned too, such as a sum that cancels or a long recurrence."""
        run = self._in_onnxruntime(case, values)
        if not Spread().covers(run(values)[output], run(values)[output]):  # it draws random numbers
            return Spread()
        feeds = ({name: rounded(values[name], way) for name in case.inputs} for way in ROUNDINGS)
        return spread_of((run(feed)[output] for feed in feeds), values[output])

    def _in_onnxruntime(self, case: NodeCase, like: Values) -> Callable[[Values], Values]:
        proto = as_model(self.model, [case], like)
        for value in proto.graph.input:
            if value.type.HasField("tensor_type"):
                value.type.tensor_type.ClearField("shape")  # rounding may change it
        reference = Reference(proto)
        kinds = dict(zip(case.results, (sample_of(self.model, name) for name in case.outputs), strict=True))

        def run(values: Values) -> Values:
            results = reference.run({name: values[name] for name in case.inputs}, kinds)
            return dict(zip(case.outputs, results.values(), strict=True))

        return run

    def first_to_differ(self, output: str) -> int | None:
        """Bisect on models that are cut short. Showing every value at once would undo the fusion that may be wrong."""
        model = self.model
        suspects = model.needed([output])
        used = {name for number in suspects for name in model.reads[number]}
        while len(suspects) > 1:  # the last suspect is known to be wrong
            middle = model.nodes[suspects[len(suspects) // 2 - 1]]
            names = [name for name in middle.output if name in used]
            wrong = self._wrong_values(*self._in_both(names))
            behind = set(model.needed(wrong or names))
            remaining = behind if wrong else set(suspects) - behind
            suspects = [number for number in suspects if number in remaining]
        return suspects[0] if suspects else None

    def only_magnifies(self, number: int) -> bool:
        """Whether onnxruntime's node goes as wrong, if it is given the device's inputs."""
        model = self.model
        outputs = [name for name in model.nodes[number].output if name]
        case = next(case for case in node_cases(model, outputs, self._feed) if case.number == number)
        if not (computed := [name for name in case.inputs if name not in self._feed]):
            return False
        ours, theirs = (self._feed | values for values in self._in_both(computed))
        run = self._in_onnxruntime(case, theirs)
        return bool(self._wrong_values(run(ours), run(theirs)))

    def _in_both(self, names: list[str]) -> tuple[Values, Values]:
        """These values from the device, and from onnxruntime."""
        cut = cut_short(self.model, names)
        actual = self._on_device(cut, self._feed)
        return actual, Reference(cut).run(self._feed, actual)

    def _wrong_values(self, actual: Values, expected: Values) -> list[str]:
        differing = [name for name in actual if compare(actual[name], expected[name], self._tolerance).problem]
        return [name for name in differing if not self.is_rounding(name, actual[name], expected[name])]
