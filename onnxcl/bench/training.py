"""A contestant that times a training step.

Each starts from the same weights, and its answer is the losses of its first steps on one batch.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from onnxcl.bench.contestant import Contestant

_CHECKED_STEPS = 3  # the third is the first whose loss depends on the optimizer's state
_MOST_SKIPPED = 20  # each halves the loss scale


def stepping(name: str, device: str, setup: str, step: Callable[[], Any], repeats: int) -> Contestant:
    """`step` starts a step, and `float` of its result waits for the whole of it."""
    losses = _first_losses(step)

    def call() -> float:
        for _ in range(repeats - 1):
            step()
        return float(step())

    setup = f"{setup}; first losses {', '.join(f'{loss:.4f}' for loss in losses)}"
    return Contestant(name, device, setup, call, lambda: [np.array(losses)], repeats=repeats)


def _first_losses(step: Callable[[], Any]) -> list[float]:
    """Without repeats: loss scaling skips a step whose gradients overflow, and runtimes overflow at other scales."""
    losses, skipped = [float(step())], 0
    while len(losses) < _CHECKED_STEPS:
        if (loss := float(step())) == losses[-1] and skipped < _MOST_SKIPPED:
            skipped += 1
        else:
            losses.append(loss)
    return losses
