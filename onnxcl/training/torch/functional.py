"""A module as a function without state: its parameters and buffers go in, and those that it changes come out."""

import random
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from onnxcl.errors import ModelError, UnsupportedError
from onnxcl.training.batches import leaves
from onnxcl.training.torch.calls import Call
from onnxcl.training.torch.rewrites import Rewrites

OUTPUT, LOSS = "output", "loss"  # the names of a module's only output, and of a loss function's result


def variables_of(module: Any, with_ties: bool = False) -> dict[str, Any]:
    """Its parameters and buffers. One that is tied goes by its first name, or `with_ties` by each."""
    once = not with_ties
    return dict(module.named_parameters(remove_duplicate=once)) | dict(module.named_buffers(remove_duplicate=once))


def settings_of(module: Any) -> dict[str, Any]:
    """The plain attributes of it and its submodules, `training` among them. A trace holds them as constants."""
    return {
        f"{prefix}.{key}".lstrip("."): value
        for prefix, part in module.named_modules()
        for key, value in vars(part).items()
        if isinstance(value, int | float | str)
    }


class Functional(nn.Module):
    """Takes the variables and then the call's arrays. Gives the outputs and the updates that `layout` lists."""

    def __init__(
        self, module: Any, trainable: Collection[str], is_training: bool, call: Call, loss: Callable[..., Any] | None
    ) -> None:
        super().__init__()
        self._hidden = module, loss  # in a tuple, so that the exporter does not take them for submodules
        self._trainable, self._is_training, self._call = trainable, is_training, call
        self.layout = Layout()

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        with self._holding(tensors, averages=True) as (given, rewrites, inputs):
            return self._results(given, rewrites, inputs)

    def eagerly(self, tensors: Sequence[Any]) -> dict[str, Any]:
        """The outputs of the module as it is, without rewrites."""
        with self._holding([x.detach().clone() for x in tensors], averages=False) as (_, _, inputs):
            return self._outputs(inputs)[1]

    @contextmanager
    def _holding(self, tensors: Sequence[Any], averages: bool) -> Iterator[tuple[Any, Rewrites, list[Any]]]:
        module, own = self._hidden[0], variables_of(self._hidden[0])
        # Clones, since a traced function may not change its inputs.
        given = {name: x if name in self._trainable else x.clone() for name, x in zip(own, tensors, strict=False)}
        traced = {id(own[name]): x for name, x in given.items()}
        with _borrowed(module, traced, self._is_training, averages), torch.enable_grad():
            yield given, Rewrites(traced), [x.clone() for x in tensors[len(own) :]]

    def _outputs(self, inputs: Sequence[Any]) -> tuple[Any, dict[str, Any]]:
        """The module's result, and the outputs by name."""
        module, loss = self._hidden
        args, kwargs, targets = self._call.filled(inputs)
        result = module(*args, **kwargs)
        outputs = dict(_named_outputs(result, "")) if loss is None else {LOSS: loss(result, *targets)}
        if not outputs or not all(isinstance(x, torch.Tensor) for x in outputs.values()):
            raise ModelError(f"The {'loss' if loss else 'module'} must return a tensor, or a tuple or dict of tensors.")
        return result, outputs

    def _results(self, given: Mapping[str, Any], rewrites: Rewrites, inputs: Sequence[Any]) -> tuple[Any, ...]:
        module, loss = self._hidden
        before = variables_of(module, with_ties=True)
        versions = {name: x._version for name, x in given.items()}
        settings, held, draws = settings_of(module), _loose_tensors(module), _generator_states()
        with rewrites:
            result, outputs = self._outputs(inputs)
        after = variables_of(module, with_ties=True)
        rewrites.check(outputs.values())
        updates = {n: after[n].clone() for n, x in given.items() if x is not after[n] or x._version != versions[n]}
        for name, x in updates.items():
            if name in self._trainable or (x.shape, x.dtype) != (given[name].shape, given[name].dtype):
                raise UnsupportedError(
                    f"The module replaces {name!r}. Only a buffer may change, and not its shape or type."
                )
        if draws != _generator_states():
            raise UnsupportedError("The module draws from Python's or NumPy's random numbers. Use torch.rand instead.")
        state = [name for name, value in settings_of(module).items() if settings.get(name, value) != value]
        state += [name for name in variables_of(module) if name not in before]
        if kept := {name: x for name, x in _loose_tensors(module).items() if x is not held.get(name)}:
            with Rewrites({}) as again:  # they are state only if the next call reads them
                self._outputs(inputs)
            state += [name for name, x in kept.items() if id(x) in again.read]
        if state:
            raise UnsupportedError(
                f"The module keeps {state[0]!r} from one call to the next. Make it a buffer, with register_buffer. "
                "If it is a cache, call the module once beforehand."
            )
        self.layout.record(result if loss is None else None, list(outputs), list(updates))
        return (*outputs.values(), *updates.values())


class Layout:
    """What the results of a traced call are. The exporter undoes changes to a module's attributes, but not to this."""

    def record(self, result: Any, outputs: list[str], updated: list[str]) -> None:
        self.outputs, self.updated = outputs, updated
        self._kind = dict if isinstance(result, Mapping) else list if isinstance(result, list | tuple) else None

    def structured(self, values: Mapping[str, Any]) -> Any:
        if self._kind is None:
            return next(iter(values.values()))
        return dict(values) if self._kind is dict else list(values.values())


@contextmanager
def _borrowed(module: Any, traced: Mapping[int, Any], is_training: bool, averages: bool) -> Iterator[None]:
    """The module with `traced` for its tensors, by their `id`. Its attributes are put back afterwards.

    `averages` makes a batch norm's momentum=None traceable.
    """
    attributes = [(part, dict(vars(part))) for part in module.modules()]
    try:
        with ExitStack() as hooks:
            if not is_training:
                module.eval()
            for part in module.modules():
                for kind in ("_parameters", "_buffers"):
                    vars(part)[kind] = {key: traced.get(id(x), x) for key, x in vars(part)[kind].items()}
                is_norm = isinstance(part, nn.modules.batchnorm._BatchNorm)
                if averages and is_norm and part.momentum is None and part.training and part.track_running_stats:
                    hooks.enter_context(part.register_forward_pre_hook(_average_equally))
                    hooks.enter_context(part.register_forward_hook(lambda norm, *_: setattr(norm, "momentum", None)))
            yield
    finally:
        for part, values in attributes:
            vars(part).clear()
            vars(part).update(values)


def _average_equally(norm: Any, inputs: Any) -> None:
    """What momentum=None means. PyTorch works it out with Python's numbers, which a trace cannot follow."""
    norm.momentum = 1 / (norm.num_batches_tracked + 1).to(norm.running_mean.dtype)


def _named_outputs(result: Any, name: str) -> Iterator[tuple[str, Any]]:
    """What is no tensor, such as a language model's cache, is left out."""
    if isinstance(result, torch.Tensor):
        yield name or OUTPUT, result
    elif isinstance(result, Mapping):
        for key, item in result.items():
            yield from _named_outputs(item, f"{name}.{key}" if name else str(key))
    elif isinstance(result, Sequence) and not isinstance(result, str):
        for number, item in enumerate(result):
            yield from _named_outputs(item, f"{name or OUTPUT}.{number}")


def _loose_tensors(module: Any) -> dict[str, Any]:
    """Those in plain attributes. A recurrent layer lists its own weights there."""
    return {
        f"{prefix}.{key}".lstrip(".") + (f"[{number}]" if x is not value else ""): x
        for prefix, part in module.named_modules()
        for key, value in vars(part).items()
        if key not in ("_parameters", "_buffers", "_flat_weights")
        for number, x in enumerate(leaves(value))
        if isinstance(x, torch.Tensor)
    }


def _generator_states() -> tuple[Any, str]:
    _, keys, *position = np.random.get_state()
    return random.getstate(), f"{np.asarray(keys).tolist()} {position}"
