"""The cases of `suite:operators`: each row of the table of operators, at a small and at a large size."""

import math
from typing import NamedTuple

import onnx

from onnxcl.graph.dtypes import Data
from onnxcl.models.operators.microsoft import MICROSOFT
from onnxcl.models.operators.standard import RANDOM, STANDARD

PREFIX = "operator:"
SCALES = {"small": 1, "large": 10}
ROWS = STANDARD | {f"com.microsoft.{name}": row for name, row in MICROSOFT.items()}


class OperatorCase(NamedTuple):
    row: str
    size: str

    def __str__(self) -> str:
        return f"{PREFIX}{self.row}:{self.size}"

    @property
    def operator(self) -> str:
        return self.row.partition("-")[0]

    @property
    def tolerance(self) -> float:
        return math.inf if self.row in RANDOM else 0.0

    def model(self) -> onnx.ModelProto:
        return ROWS[self.row](SCALES[self.size]).model(self.operator)

    def feed(self) -> dict[str, Data]:
        return ROWS[self.row](SCALES[self.size]).values(fed=True)


OPERATOR_CASES = {str(case): case for case in (OperatorCase(row, size) for row in sorted(ROWS) for size in SCALES)}


def operator_groups() -> dict[str, list[str]]:
    """The cases of the whole suite, of each operator, and of each of its forms."""
    groups = {"suite:operators": list(OPERATOR_CASES)}
    for name, case in OPERATOR_CASES.items():
        for part in dict.fromkeys((case.operator, case.row)):
            groups.setdefault(PREFIX + part, []).append(name)
    return groups
