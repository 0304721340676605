"""Giving a resumed run the plans that its first process had.

Which plan serves a shape depends on the shapes that came before it, and plans differ in their rounding. Without this,
a run on batches of many shapes would not resume to the same bits.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress

import numpy as np

from onnxcl.errors import InputError
from onnxcl.training.batches import leaves, map_batch
from onnxcl.training.source import Batch
from onnxcl.training.state import TrainingState

_MOST_SHAPES = 64  # that a checkpoint remembers


class Primer:
    def __init__(self, earlier: Iterable[Iterable[Sequence[int]]] = ()) -> None:
        """`earlier` is the `shapes` of a checkpoint."""
        self.shapes = dict.fromkeys(tuple(map(tuple, shapes)) for shapes in earlier)  # in the order that they came
        self._is_primed = not self.shapes

    def before_step(self, state: TrainingState, batch: Batch) -> None:
        if len(self.shapes) < _MOST_SHAPES:
            self.shapes.setdefault(tuple(leaf.shape for leaf in leaves(batch)))
        if not self._is_primed:
            self._is_primed = True
            if len(self.shapes) > 1:
                self._prime(state, batch)

    def _prime(self, state: TrainingState, batch: Batch) -> None:
        """Take a step with each shape, and take them all back."""
        progress, metric_state = state.progress(), state.metric_state("train")
        try:
            for shapes in self.shapes:
                with suppress(InputError):  # the values are made up
                    float(state.train(_resized(batch, shapes)))
        finally:
            state.restore(progress)
            state.set_metric_state("train", metric_state)


def _resized(batch: Batch, shapes: Iterable[Sequence[int]]) -> Batch:
    sizes = iter(shapes)
    return map_batch(lambda leaf: np.resize(leaf, next(sizes, leaf.shape)), batch)
