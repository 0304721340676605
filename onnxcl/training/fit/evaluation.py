"""One pass over data that only measures, for `evaluate` and for the validation in `fit`."""

import contextlib
from collections.abc import Callable

from onnxcl.errors import InputError
from onnxcl.training.batches import Batches, once
from onnxcl.training.fit.callback_list import CallbackList
from onnxcl.training.state import TrainingState
from onnxcl.training.sync import ModelSync

IN_FLIGHT = 2  # the latest steps, which may still be running, so that reading their losses would wait


def evaluate(
    sync: ModelSync,
    data: Batches,
    steps: int | None,
    callbacks: CallbackList | None = None,
    between: Callable[[], None] = lambda: None,
) -> dict[str, float]:
    call = callbacks.call if callbacks else lambda *_: None
    if (model := sync.state.source.keras_model) is not None:
        model.stop_evaluating = False
    call("on_test_begin", {})
    sync.reset_metrics("evaluate")
    try:
        with contextlib.closing(once(data, steps)) as batches:
            for n, batch in enumerate(batches):
                call("on_test_batch_begin", n, {})
                sync.ready_for("evaluate", batch).test(batch)
                if callbacks and callbacks.wants("on_test_batch_end"):
                    call("on_test_batch_end", n, sync.batch_logs("evaluate"))
                between()
                if getattr(model, "stop_evaluating", False):
                    break
        logs = sync.state.metrics("evaluate")
        sync.write_metrics()
    except InputError:
        drain(sync.state)
        raise
    call("on_test_end", dict(logs))
    return logs


def drain(state: TrainingState) -> None:
    """Wait for the steps in flight behind one that failed, and drop their errors, which a later wait would raise."""
    for _ in range(2 * IN_FLIGHT):
        with contextlib.suppress(InputError):
            state.metric_state("train")
            return
