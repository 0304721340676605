"""What TensorFlow Lite's interpreter makes of a file, or why it cannot run it."""

import bisect
import contextlib
import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any

from onnxcl.converters.failures import gist
from onnxcl.converters.lite_file import LiteFile
from onnxcl.converters.lite_graph import Operator
from onnxcl.converters.lite_process import Crash, Timeout, ask
from onnxcl.errors import ConversionError

_LEAST_SECONDS = 15
_ELEMENTS_PER_SECOND = 500_000  # of all tensors: far fewer than a slow, busy machine gets through
_MOST_CRASHES = 8  # inputs out of range cause some, and each costs a new process
_GIVE_EXAMPLE = "If it needs certain inputs, give them with example= (--example)."


class Rejected(Exception):
    """The interpreter fails on these inputs, though perhaps not on others."""


class Interpreter:
    """Tensors are known by their index."""

    def __init__(self, file: LiteFile) -> None:
        self._file = file
        self._operators = {x.index: x for x in file.graph.operators}
        self._loops = [x for x in file.graph.all_operators() if x.kind == "WHILE"]
        self._elements = sum(math.prod(x.stored_shape) for x in file.graph.all_tensors())
        self._has_run, self._crashes, self._culprit = False, 0, ""
        self.uses_xnnpack = False

    def shapes(self, inputs: Mapping[int, Sequence[int]], wanted: Sequence[int]) -> list[list[int] | None]:
        """Those that are known without a run."""
        return self._ask(inputs, wanted, run=False)

    def run(self, inputs: Mapping[int, Any], wanted: Sequence[int], **other: Any) -> list[Any]:
        """`other` may name another `source` and `subgraph`."""
        results = self._ask(inputs, wanted, run=True, **other)
        self._has_run = True
        return results

    def _ask(self, inputs: Mapping[int, Any], wanted: Sequence[int], *, run: bool, **other: Any) -> list[Any]:
        if self._crashes >= _MOST_CRASHES:
            raise Rejected(f"TFLite's interpreter crashes{self._culprit}")
        request = {"source": str(self._file.path.absolute()), "subgraph": self._file.subgraph, **other}
        request |= {"inputs": dict(inputs), "wanted": list(wanted), "run": run, "xnnpack": self.uses_xnnpack}
        reply = self._reply(request)
        # The plain kernels are the reference, but only XNNPACK has some operators, such as MediaPipe's.
        is_lacking = reply is None or (isinstance(reply, str) and (not run or "unresolved custom op" in reply))
        if is_lacking and not self.uses_xnnpack and not self._has_run:
            second = self._reply(request | {"xnnpack": True})
            if isinstance(second, list):
                self.uses_xnnpack, reply = True, second
        if isinstance(reply, list):
            return reply
        if reply is not None:
            raise Rejected(gist(ValueError(reply)))
        self._crashes += 1
        if self._crashes == 1 and not other and (culprit := self._crashing_operator(request)):
            self._culprit = f" in {culprit}"
        cause = f"TFLite's interpreter crashes{self._culprit}"
        if self._crashes == _MOST_CRASHES and not self._has_run:
            raise ConversionError(f"Cannot check the export of '{self._file.path}': {cause}.\n{_GIVE_EXAMPLE}")
        raise Rejected(cause)

    def _reply(self, request: dict[str, Any]) -> list[Any] | str | None:
        """None for a crash."""
        fed = sum(getattr(x, "size", 0) for x in request["inputs"].values())
        # The tensors of a file with open sizes grow with its inputs.
        seconds = _LEAST_SECONDS + (self._elements + fed * len(self._operators)) / _ELEMENTS_PER_SECOND
        try:
            return ask(seconds, **request)
        except Crash:
            return None
        except Timeout:
            suspect = f", perhaps because {self._loops[0]} never ends" if self._loops else ""
            cause = f"TFLite's interpreter gives no result in {seconds:.0f} s{suspect}"
            if self._has_run:
                self._crashes, self._culprit = _MOST_CRASHES, ""
                raise Rejected(cause) from None
            raise ConversionError(
                f"Cannot check the export of '{self._file.path}': {cause}.\n{_GIVE_EXAMPLE}"
            ) from None

    def _crashing_operator(self, request: dict[str, Any]) -> Operator | None:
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
