"""Giving a resumed run the plans that its first process had.

Which plan serves a shape depends on the shapes that came before it, and plans differ in their rounding. Without this,
a run on batches of many shapes would not resume to the same bits.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress

import numpy as np

from onnxcl.errors import InputError
from onnxcl.training.batches import leaves, map_nest
from onnxcl.training.source import Batch
from onnxcl.training.state import TrainingState

_SHAPES = 64  # that a checkpoint remembers


class Primer:
    def __init__(self, earlier: Iterable[Iterable[Sequence[int]]] = ()) -> None:
        """`earlier` is the `shapes` of a checkpoint."""
        self.shapes = dict.fromkeys(tuple(map(tuple, shapes)) for shapes in earlier)  # in the order that they came
        self._is_primed = not self.shapes

    def before_step(self, training_state: TrainingState, batch: Batch) -> None:
        if len(self.shapes) < _SHAPES:
            self.shapes.setdefault(tuple(leaf.shape for leaf in leaves(batch)))
        was_primed, self._is_primed = self._is_primed, True
        if not was_primed and len(self.shapes) > 1:
            self._prime(training_state, batch)

    def _prime(self, training_state: TrainingState, batch: Batch) -> None:
        """Take a step with each shape, and take them all back."""
        progress, tallies = training_state.progress(), training_state.tallies("train")
        try:
            for shapes in self.shapes:
                with suppress(InputError):  # the values are made up
                    float(training_state.train(_resized(batch, shapes)))
        finally:
            training_state.restore(progress)
            training_state.reset_metrics("train")
            if tallies:
                training_state.set_tallies("train", tallies)


def _resized(batch: Batch, shapes: Iterable[Sequence[int]]) -> Batch:
    sizes = iter(shapes)
    return Batch(*(map_nest(lambda leaf: np.resize(leaf, next(sizes, leaf.shape)), part) for part in batch))
