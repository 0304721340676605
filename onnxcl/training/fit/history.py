"""What `fit` returns."""

import json
import math
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from onnxcl.storage.writing import write_file

_VERSION = 1


@dataclass
class History:
    """The logs of each finished epoch, including those from before the run was resumed."""

    params: dict[str, Any] = field(default_factory=dict)
    epoch: list[int] = field(default_factory=list)  # from 0
    logs: list[dict[str, Any]] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)

    @property
    def history(self) -> dict[str, list[Any]]:
        """As in Keras: for each name, its values in the epochs that have one."""
        return {name: [row[name] for row in self.logs if name in row] for name in self.names}

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(name for row in self.logs for name in row))

    def save(self, path: str | os.PathLike[str]) -> None:
        """As JSON. Each list has an entry for every epoch: null where it was not measured, or is not finite."""
        columns = {name: [_number(row.get(name)) for row in self.logs] for name in self.names}
        fields = {"version": _VERSION, "epoch": self.epoch, "seconds": self.seconds, "history": columns}
        write_file(Path(path), (json.dumps(fields, allow_nan=False) + "\n").encode(), make_folder=True)

    def plot(self, path: str | os.PathLike[str], title: str = "") -> None:
        """Draw the curves into a .png or .svg file."""
        from onnxcl.training.fit.plot import draw

        curves = {
            name: [
                (n + 1, value)
                for n, row in zip(self.epoch, self.logs, strict=True)
                if (value := _number(row.get(name))) is not None
            ]
            for name in self.names
        }
        write_file(Path(path), draw(curves, title, Path(path).suffix.lower()), make_folder=True)


def _number(value: Any) -> float | None:
    try:
        return float(value) if math.isfinite(value) else None
    except (TypeError, ValueError):
        return None
