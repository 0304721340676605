"""The actor of data-parallel training. It keeps nothing but plans between calls, so Ray may restart it at any time."""

from collections.abc import Sequence
from typing import Any

from onnxcl.bridges.ray.devices import claim, import_ray
from onnxcl.training.data_parallel import Shard, ShardRunner
from onnxcl.training.source import Values


class Worker:
    def __init__(self, devices: Sequence[int | str] | None) -> None:
        self._devices = devices
        self._runner: ShardRunner | None = None

    def run(self, program: list[Any], common: Values, shard: Shard) -> Values:
        """The program's reference comes in a list, which keeps Ray from fetching it for every step."""
        if self._runner is None:  # here, since Ray reports a constructor's failure as a death
            device, self._claim = claim(self._devices)
            self._runner = ShardRunner(device)
        return self._runner.run(program[0].hex(), lambda: import_ray().get(program[0]), common, shard)
