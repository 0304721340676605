"""The actor of data-parallel training. It keeps nothing but plans between steps, so Ray may restart it at any time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

import numpy as np

from onnxcl.bridges.ray_devices import claim, import_ray
from onnxcl.graph.dtypes import Data
from onnxcl.training.learner import Learner
from onnxcl.training.source import Batch, Mode, Pass, Progress, Source, Values

_GOLDEN = 0x9E3779B9  # a stride that keeps the workers' seeds far apart


@dataclass
class Recipe(Source):
    """A training pass without the model that it came from, so that a worker needs no TensorFlow."""

    mode: Pass
    trainable: Sequence[str]
    variables: Values
    precision: str
    optimizer = None

    def read(self) -> Progress:
        return Progress(dict(self.variables))

    def feed(self, batch: Batch) -> dict[str, Data]:
        return dict(batch.x)

    def pass_for(self, mode: Mode, batch: Batch) -> Pass:
        return self.mode

    def results(self, tallies: object) -> NoReturn:
        raise TypeError("Only the driver has the model.")

    structured = export = results  # type: ignore[assignment]


class Share(NamedTuple):
    """What one shard of a batch adds to a step."""

    loss: float
    slopes: dict[str, Data]
    state: dict[str, Data]  # the next values of statistics and generators
    counted: dict[str, Data]  # what the tallies have gained


class Worker:
    def __init__(self, devices: Sequence[int | str] | None) -> None:
        self._devices = devices
        self._claim: tuple[object, ...] = ()
        self._recipe: object = None

    def share(self, recipe: list[object], moving: Values, feed: Values, rank: int, seed: int, steps: int) -> Share:
        """The recipe's reference comes in a list, which keeps Ray from fetching it for every step."""
        if not self._claim:  # here, since Ray reports a constructor's failure as a death
            self._claim = self._device, _ = claim(self._devices)
        if recipe[0] != self._recipe:
            self._source: Recipe = import_ray().get(recipe[0])
            self._learner, self._recipe = Learner(self._source, self._device, self._source.precision), recipe[0]
        learner, mode = self._learner, self._source.mode
        # Each worker draws numbers of its own, or every shard would get the same dropout.
        learner.seed, learner.steps = (seed + rank * _GOLDEN) % 2**64, steps
        learner.set_weights({name: _reseeded(name, x, rank) for name, x in moving.items()})
        learner.reset_metrics("train")
        loss, slopes = learner.share(Batch(feed))
        counted = {name: np.asarray(x - mode.tallies[name]) for name, x in learner.tallies("train").items()}
        return Share(loss, slopes, learner.weights(mode.updates.__contains__), counted)


def _reseeded(name: str, x: Data, rank: int) -> Data:
    if "seed_generator_state" not in name or x.shape != (2,):
        return x
    return np.array([(int(x[0]) + rank * _GOLDEN) % 2**31, x[1]], x.dtype) if rank else x
