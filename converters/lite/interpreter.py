"""What TensorFlow Lite's interpreter makes of a file, or why it cannot run it."""

import bisect
import contextlib
import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any

from onnxcl.child import Crashed, Hung
from onnxcl.converters.failures import gist
from onnxcl.converters.lite.file import LiteFile
from onnxcl.converters.lite.process import ask
from onnxcl.errors import ConversionError

_LEAST_SECONDS = 5
_ELEMENTS_PER_SECOND = 200_000  # of all tensors: far fewer than a slow, busy machine gets through
# Inputs that a model was not made for cause some of each, so others are tried, up to this many.
_MOST_CRASHES, _MOST_TIMEOUTS = 8, 3


class Rejected(Exception):
    """The interpreter fails on these inputs, though perhaps not on others."""


class Interpreter:
    """Tensors are known by their index."""

    def __init__(self, file: LiteFile) -> None:
        self._file = file
        self._operators = {x.index: str(x) for x in file.graph.operators}
        self._loops = [str(x) for x in file.graph.all_operators() if x.kind == "WHILE"]
        self._elements = sum(math.prod(x.stored_shape) for x in file.graph.all_tensors())
        # This operator leaves the rows after its last detection as it finds them.
        detectors = [x for x in file.graph.operators if x.kind == "TFLite_Detection_PostProcess"]
        self._cleared = [tensor.index for operator in detectors for tensor in operator.outputs]
        self._crashes: list[str] = []
        self._timeouts: list[str] = []
        self._has_run = self.uses_xnnpack = False

    def shapes(self, inputs: Mapping[int, Sequence[int]], wanted: Sequence[int]) -> list[list[int] | None]:
        """Those that are known without a run."""
        return self._ask(inputs=inputs, wanted=wanted, run=False)

    def run(self, inputs: Mapping[int, Any], wanted: Sequence[int], **other: Any) -> list[Any]:
        """`other` may name another `source` and `subgraph`, or a number of `calls`."""
        cleared = [index for index in self._cleared if "source" not in other or index in wanted]
        results = self._ask(inputs=inputs, wanted=wanted, run=True, cleared=cleared, **other)
        self._has_run = True
        return results

    def _ask(self, **given: Any) -> list[Any]:
        for failures, most in ((self._crashes, _MOST_CRASHES), (self._timeouts, _MOST_TIMEOUTS)):
            if len(failures) >= most and self._has_run:
                raise Rejected(failures[0])
            if len(failures) >= most:
                raise ConversionError(
                    f"The export cannot be checked, because {failures[0]}.\n"
                    "If the model needs certain inputs, give them with example= (--example)."
                )
        usual = {"source": self._file.source, "subgraph": self._file.subgraph, "xnnpack": self.uses_xnnpack}
        request: dict[str, Any] = {**usual, "cleared": [], **given}
        reply = self._reply(request)
        # The plain kernels are the reference, but XNNPACK runs some files that they refuse or crash on.
        is_hopeless = reply is None or (isinstance(reply, str) and not request["run"])
        if is_hopeless and not self.uses_xnnpack and not self._has_run:
            second = self._reply(request | {"xnnpack": True})
            if isinstance(second, list):
                self.uses_xnnpack, reply = True, second
        if isinstance(reply, list):
            return reply
        if reply is not None:
            raise Rejected(gist(ValueError(reply)))
        culprit = None if self._crashes or "source" in given else self._crashing_operator(request)
        self._crashes.append(f"TFLite's interpreter crashes{f' in {culprit}' if culprit else ''}")
        raise Rejected(self._crashes[0])

    def _reply(self, request: dict[str, Any]) -> list[Any] | str | None:
        """None for a crash."""
        # The tensors of a file with open sizes grow with its inputs.
        fed = sum(x.size if request["run"] else math.prod(x) for x in request["inputs"].values())
        seconds = _LEAST_SECONDS + (self._elements + fed * len(self._operators)) / _ELEMENTS_PER_SECOND
        try:
            return ask(seconds, **request)
        except Crashed:
            return None
        except Hung:
            suspect = f", perhaps because {self._loops[0]} never ends" if self._loops else ""
            self._timeouts.append(f"TFLite's interpreter gives no result in {seconds:.0f} s{suspect}")
            raise Rejected(self._timeouts[-1]) from None

    def _crashing_operator(self, request: dict[str, Any]) -> str | None:
        """The last of the fewest operators that crash it."""
        subgraphs = list(self._file.model.subgraphs)
        whole = subgraphs[self._file.subgraph]

        def crashes(count: int) -> bool:
            subgraphs[self._file.subgraph] = part = copy.copy(whole)
            part.operators, part.outputs = whole.operators[:count], []
            return self._reply(request | {"source": self._file.packed(subgraphs), "wanted": []}) is None

        with contextlib.suppress(Exception):  # only a diagnosis: the crash is reported with or without it
            count = bisect.bisect_left(range(len(whole.operators)), True, key=crashes)
            return self._operators.get(count - 1)
        return None
