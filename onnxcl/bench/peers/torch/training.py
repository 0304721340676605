"""A training step in PyTorch at its best: cuDNN autotuned, the faster memory format, a fused optimizer."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from onnxcl.bench.contest import fastest
from onnxcl.bench.contestant import PEAK_BYTES, Conditions, Contestant
from onnxcl.bench.peers.torch.memory import peak_rise
from onnxcl.bench.peers.torch.peer import HALVES, capture, device_name, prepare
from onnxcl.bench.peers.torch.program import as_tensor
from onnxcl.bench.peers.torch.trainable import Bert, ConvNet, Trainable
from onnxcl.bench.training import stepping
from onnxcl.bench.workload import Workload
from onnxcl.models.bert import BERT
from onnxcl.training.optimizers import SGD, Adam


def enter(workload: Workload, conditions: Conditions) -> list[Contestant]:
    return _enter("pytorch", workload, conditions, in_graph=conditions.device.kind != "cpu")


def enter_eager(workload: Workload, conditions: Conditions) -> list[Contestant]:
    return _enter("pytorch-eager", workload, conditions, in_graph=False)


def _enter(name: str, workload: Workload, conditions: Conditions, *, in_graph: bool) -> list[Contestant]:
    device, (inputs, labels), optimizer = prepare(conditions), workload.training_batch, workload.optimizer
    assert optimizer is not None
    given = workload.model.graph, inputs, device
    networks: dict[str, Callable[[], Trainable]]
    if workload.name == BERT:
        networks = {"fused attention": partial(Bert, *given)}
    else:
        networks = {"channels-first": partial(ConvNet, *given, False), "channels-last": partial(ConvNet, *given, True)}

    def contestant(way: str) -> Contestant:
        targets = as_tensor(labels).long().to(device)
        state = TrainingState(networks[way](), targets, optimizer, conditions.precision, in_graph)
        step: Callable[[], Tensor] = state.step
        if in_graph:
            restart = state.restarter()
            step = capture(state.step)
            restart()  # warming up has trained it
        setup = f"data on the device, {'CUDA graph' if in_graph else 'eager'}, {way}, fused optimizer"
        setup += {"fp16": ", autocast, GradScaler", "bf16": ", autocast"}.get(conditions.precision, "")
        found = stepping(name, device_name(device), setup, step, conditions.repeats)
        return replace(found, counts={PEAK_BYTES: state.peak_bytes()})

    return fastest(partial(contestant, way) for way in networks)


class TrainingState:
    def __init__(
        self, network: Trainable, labels: Tensor, optimizer: SGD | Adam, precision: str, capturable: bool
    ) -> None:
        self._network, self._labels, self._half = network, labels, HALVES.get(precision)
        self._optimizer = _fused(optimizer, [x for x in network.tensors if x.requires_grad], capturable)
        # A fused optimizer unscales and skips on the device. The scaler then never waits, so a graph can hold it.
        self._scaler = torch.amp.GradScaler(labels.device.type, enabled=precision == "fp16")

    def step(self) -> Tensor:
        # Each weight is cast once in any case, and autocast's cache does not go with a CUDA graph.
        with torch.autocast(self._labels.device.type, self._half, self._half is not None, cache_enabled=False):
            loss = functional.cross_entropy(self._network(), self._labels)
        self._scaler.scale(loss).backward()
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad(set_to_none=True)
        return loss.detach()

    def peak_bytes(self) -> int:
        """Of an eager step, since a graph's replay does not ask the allocator. It takes that step."""
        rise = peak_rise(self.step, self._labels.device)
        return rise + sum(x.nbytes for x in (*self._network.tensors, self._labels, *self._slots()))

    def restarter(self) -> Callable[[], None]:
        """A function that undoes every step from now on. It works in place, since a CUDA graph holds the addresses."""
        starts = [x.detach().to("cpu", copy=True) for x in self._network.tensors]

        def restart() -> None:
            with torch.no_grad():
                for x, start in zip(self._network.tensors, starts, strict=True):
                    x.copy_(start)
                for slot in self._slots():
                    slot.zero_()

        return restart

    def _slots(self) -> list[Tensor]:
        return [slot for slots in self._optimizer.state.values() for slot in slots.values()]


def _fused(optimizer: SGD | Adam, weights: list[Tensor], capturable: bool) -> torch.optim.Optimizer:
    if isinstance(optimizer, SGD):
        fused = torch.optim.SGD(weights, optimizer.learning_rate, optimizer.momentum, fused=True)
        for weight in weights:  # it would leave them uninitialised if the scaler skipped its first step
            fused.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        return fused
    # Keras adds its epsilon before correcting the bias. This makes the first step the same.
    betas, epsilon = (optimizer.beta_1, optimizer.beta_2), optimizer.epsilon / math.sqrt(1 - optimizer.beta_2)
    return torch.optim.AdamW(
        weights, optimizer.learning_rate, betas, epsilon, optimizer.weight_decay or 0, fused=True, capturable=capturable
    )
