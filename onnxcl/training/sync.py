"""How `Trainer` and `fit` reach a training state whose model the user may also hold."""

from collections.abc import Callable
from typing import Any

from onnxcl.graph.dtypes import Data
from onnxcl.training.source import Batch, Mode, Progress
from onnxcl.training.state import TrainingState


class ModelSync:
    """Serves a model that nobody else can change, as an ONNX one. `KerasSync` and `TorchSync` override it."""

    def __init__(self, state: TrainingState) -> None:
        self.state = state
        self.is_ahead = False  # whether the device holds something that the model lacks
        self.fingerprint = ""  # of what the user gave, which steps do not change

    def current(self, quickly: bool = False) -> TrainingState:
        """The state, with the user's changes to the model. `quickly` trusts that no weight changed unannounced."""
        return self.state

    def after_callback(self) -> None:
        """One of our own, which may have changed the model by a reference to it."""

    def batches(self, data: Any) -> Any:
        """The data, as `Batches` if it is of a kind that only this kind of model knows."""
        return data

    def may_grow(self, mode: Mode) -> bool:
        """Whether the model may make weights when it first sees a batch."""
        return False

    def ready_for(self, mode: Mode, batch: Batch) -> TrainingState:
        """The state, with any such weights."""
        return self.state

    def expect(self, progress: Progress, first: Callable[[], Batch]) -> None:
        """Before a run resumes, perhaps with its validation. `first` gives a batch to train on."""

    def finish(self) -> None:
        """After the last step of a `fit`."""

    def write_back(self) -> None:
        self.is_ahead = False

    def reset_metrics(self, mode: Mode) -> None:
        self.state.set_metric_state(mode, {})

    def write_metrics(self) -> None:
        """Bring the model's own metrics up to date."""

    def metric_state(self) -> dict[str, Data]:
        """The metric state from which training would go on."""
        return self.state.metric_state("train")

    def batch_logs(self, mode: Mode) -> dict[str, float]:
        return self.state.metrics(mode)

    def check_validation(self) -> None:
        """Raises UnsupportedError if the model would validate in a way of its own."""
