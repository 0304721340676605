"""Keeping a training state and the PyTorch module that it came from in agreement, whichever of them changes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import numpy as np
import torch

from onnxcl.errors import InputError
from onnxcl.training import fingerprints
from onnxcl.training.checkpoint import check_finite
from onnxcl.training.source import Progress
from onnxcl.training.state import TrainingState
from onnxcl.training.sync import ModelSync
from onnxcl.training.torch.functional import settings_of, variables_of
from onnxcl.training.torch.loader import Loader
from onnxcl.training.torch.source import TorchSource


class TorchSync(ModelSync):
    """A tensor that the user changes in the module replaces the device's. The others keep their pending steps."""

    def __init__(
        self,
        module: Any,
        make_state: Callable[..., TrainingState],
        seed: int | None,
        loss: Any,
        optimizer: Any,
        metrics: Any,
        frozen: Sequence[str],
        trainable: Sequence[str],
    ) -> None:
        if trainable:
            raise InputError(
                "A module says itself what is trained, so it takes no trainable=. Set requires_grad, or name the "
                "parameters to leave alone in frozen=."
            )
        self._module, self._make_state = module, make_state
        self._make_source = partial(TorchSource, module, loss, metrics=metrics, frozen=frozen)
        source = self._make_source(optimizer)
        super().__init__(make_state(source, seed=torch.initial_seed() if seed is None else seed))
        self._seen, self._versions, self._form = source.read().variables, self._read_versions(), self._read_form()
        self.fingerprint = fingerprints.of_module(module, self._seen, loss)

    def current(self, quickly: bool = False) -> TrainingState:
        if (form := self._read_form()) != self._form:
            self._restart()
            self._form = form
        elif not quickly or self._read_versions() != self._versions:
            self._take_weights()
        return self.state

    def after_callback(self) -> None:
        self.current(quickly=True)

    def batches(self, data: Any) -> Any:
        if isinstance(data, torch.utils.data.Dataset):
            raise InputError(f"A {type(data).__name__} gives samples, not batches. Pass a DataLoader of it.")
        if isinstance(data, torch.utils.data.DataLoader):
            return Loader(data, cast(TorchSource, self.state.source).parameters, self.state.seed)
        return data

    def write_back(self) -> None:
        progress = Progress(self.current().weights(), steps=self.state.steps)
        check_finite(progress, self.state)
        with torch.no_grad():
            for name, x in variables_of(self._module).items():
                x.copy_(torch.from_numpy(progress.variables[name]))
        self._seen, self._versions, self.is_ahead = progress.variables, self._read_versions(), False

    def _read_form(self) -> Any:
        """What an export depends on."""
        variables = variables_of(self._module)
        return settings_of(self._module), [(name, x.shape, x.dtype, x.requires_grad) for name, x in variables.items()]

    def _read_versions(self) -> list[tuple[int, int]]:
        """A quick sign of an assignment. It misses one through `.data`."""
        return [(x.data_ptr(), x._version) for x in variables_of(self._module).values()]

    def _take_weights(self) -> None:
        now = self.state.source.read().variables
        touched = {
            name for name, old, new in zip(now, self._versions, self._read_versions(), strict=True) if old != new
        }
        self.state.set_weights(
            {name: x for name, x in now.items() if name in touched or not self._is_unchanged(name, x)}
        )
        self.fingerprint = fingerprints.with_changes(self.fingerprint, self._seen, now)
        self._seen, self._versions = now, self._read_versions()

    def _is_unchanged(self, name: str, x: Any) -> bool:
        return name in self._seen and np.array_equal(x, self._seen[name], equal_nan=True)

    def _restart(self) -> None:
        """The optimizer starts afresh if other weights are now trained."""
        earlier, source = self.state, self._make_source(self.state.source.optimizer)
        progress, now = earlier.progress(), source.read().variables
        pending = {name: progress.variables[name] for name, x in now.items() if self._is_unchanged(name, x)}
        self.state = self._make_state(source, seed=earlier.seed)
        self.state.workers = earlier.workers
        shapes = [
            [(name, values[name].shape) for name in state.source.trainable]
            for state, values in ((earlier, progress.variables), (self.state, now))
        ]
        self.state.restore(
            Progress(pending, progress.slots, progress.steps) if shapes[0] == shapes[1] else Progress(pending)
        )
        self.state.set_metric_state("train", earlier.metric_state("train"))
        self.state.set_metric_state("evaluate", earlier.metric_state("evaluate"))
        self._seen, self._versions = now, self._read_versions()
