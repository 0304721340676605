"""One pass over data that only measures, for `evaluate` and for the validation in `fit`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from onnxcl.errors import InputError
from onnxcl.training.batches import Batches, once
from onnxcl.training.fit.hooks import Hooks
from onnxcl.training.state import TrainingState
from onnxcl.training.sync import ModelSync

IN_FLIGHT = 2  # steps whose losses would have to be waited for


def evaluate(
    sync: ModelSync,
    data: Batches,
    steps: int | None,
    hooks: Hooks | None = None,
    between: Callable[[], None] = lambda: None,
) -> dict[str, float]:
    call = hooks.call if hooks else lambda *_: None
    if (model := sync.training_state.source.keras_model) is not None:
        model.stop_evaluating = False
    call("on_test_begin", {})
    sync.reset_metrics("evaluate")
    try:
        with contextlib.closing(once(data, steps)) as batches:
            for n, batch in enumerate(batches):
                call("on_test_batch_begin", n, {})
                sync.training_state.test(batch)
                if hooks and hooks.wants("on_test_batch_end"):
                    call("on_test_batch_end", n, sync.batch_logs("evaluate"))
                between()
                if getattr(model, "stop_evaluating", False):
                    break
        logs = sync.training_state.metrics("evaluate")
        sync.write_metrics()
    except InputError:
        drain(sync.training_state)
        raise
    call("on_test_end", dict(logs))
    return logs


def drain(training_state: TrainingState) -> None:
    """The steps in flight behind one that failed may fail too, and would say so at some later wait."""
    for _ in range(2 * IN_FLIGHT):
        with contextlib.suppress(InputError):
            training_state.tallies("train")
            return
