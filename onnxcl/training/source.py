"""What a kind of model must offer to be trained."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import onnx

from onnxcl.graph.dtypes import Data
from onnxcl.graph.halves import Half
from onnxcl.graph.tensor import Tensor
from onnxcl.training.optimizers import Optimizer

Mode: TypeAlias = Literal["train", "evaluate", "predict"]
Values: TypeAlias = Mapping[str, Data]
Slot: TypeAlias = tuple[str, str]  # the optimizer's name for it, and its variable's, or "" if it belongs to none


class Batch(NamedTuple):
    """Each part is a NumPy array, a list, tuple or dict of them, or None."""

    x: Any
    y: Any = None
    sample_weight: Any = None


class Owner(NamedTuple):
    """The model's tensor that one in a file stands for, and what turns the file's values into that tensor's."""

    name: str
    undo: Callable[[Data], Data] = np.asarray


@dataclass(frozen=True)
class Pass:
    """One mode of a model, as a function without state.

    The inputs of `model` are a batch's feed, and the variables and the metric state under their own names. The other
    fields name its outputs. `finish` may add outputs, from the lowered ones and a function that gives any input.
    """

    model: onnx.ModelProto
    loss: str | None = None  # a scalar
    predictions: Sequence[str] = ()
    updates: Mapping[str, str] = field(default_factory=dict)  # the next value of a variable or of metric state
    metric_state: Values = field(default_factory=dict)  # the metric state before the first batch
    finish: Callable[[Mapping[str, Tensor], Callable[[str], Tensor]], Mapping[str, Tensor]] | None = None
    on_host: Callable[[Values], dict[str, Data]] = dict  # makes the inputs of `model` from a batch's feed
    # For a source that `traces_update`: the inputs that are slots, and the outputs that are the weights' gradients.
    slots: Mapping[str, Slot] = field(default_factory=dict)
    gradients: Mapping[str, str] = field(default_factory=dict)
    loss_scale: str | None = None  # what those have been multiplied by


@dataclass
class Progress:
    """How far a model has been trained."""

    variables: dict[str, Data]  # weights, moving statistics and the states of generators
    slots: dict[Slot, Data] = field(default_factory=dict)
    steps: int = 0


class Source(ABC):
    trainable: Sequence[str]  # the variables that the optimizer moves
    optimizer: Optimizer | None
    traces_update = False  # whether a pass takes its own gradients and updates the weights. It may then add slots
    policy: Half | None = None  # the type in which the model itself asks to compute, beside its float32 weights
    scales_loss = False  # whether its own optimizer does
    owners: Mapping[str, Collection[Owner]] = {}  # of the tensors that an exporter has renamed or merged
    keras_model: Any = None

    @abstractmethod
    def read(self) -> Progress:
        """Where training starts. Slots that are missing start from zero."""

    def read_slots(self, slots: Collection[Slot]) -> dict[Slot, Data]:
        """Where those that a pass has added start."""
        return {}

    def prepare(self, mode: Mode, batch: Batch) -> None:  # noqa: B027
        """Before `feed`, for a source that only learns of its outputs from a batch."""

    @abstractmethod
    def feed(self, batch: Batch) -> dict[str, Data]:
        """A batch as the inputs of a pass, in their types. Raises InputError if it does not fit the model."""

    @abstractmethod
    def pass_for(self, mode: Mode, batch: Batch) -> Pass:
        """Called for every batch. Batches that one pass can serve must get the same object."""

    @abstractmethod
    def results(self, metric_state: Values) -> dict[str, float]:
        """The loss and the metrics over the batches that have gone into `metric_state`."""

    @abstractmethod
    def structured(self, predictions: Sequence[Data]) -> Any:
        """The predictions as the model's callers expect them."""

    @abstractmethod
    def export(self, variables: Values) -> onnx.ModelProto:
        """The model for inference, with these weights."""
