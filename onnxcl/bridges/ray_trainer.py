"""Data-parallel training: Ray's workers find the gradients of a batch's shards, and the driver does all the rest."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Any, Self

import numpy as np

from onnxcl.bridges.ray_devices import check_choices, import_ray
from onnxcl.bridges.ray_worker import Recipe, Share, Worker
from onnxcl.errors import DeviceError, Error, InputError, UnsupportedError
from onnxcl.graph.dtypes import Data
from onnxcl.runtime.device import Device
from onnxcl.training.batches import Arrays, check_count, leaves, map_nest
from onnxcl.training.learner import Learner
from onnxcl.training.source import Batch, Pass, Values
from onnxcl.training.trainer import Trainer

_ACTOR_OPTIONS = {"num_cpus": 1, "max_restarts": 3, "max_task_retries": 3}


def _shared(method: Callable[..., Any]) -> Any:
    """Each time, since a Keras model that has been compiled again gets a new learner."""

    @functools.wraps(method)
    def on_workers(self: RayTrainer, *arguments: Any, **keywords: Any) -> Any:
        self._keeper.current(quickly=True).delegate = self._crew.step
        return method(self, *arguments, **keywords)

    return on_workers


class RayTrainer(Trainer):
    """A Trainer that splits each batch among `workers` Ray actors, and steps by the mean of their gradients.

    `device` is the driver's, for the optimizer and for validation. Each machine's workers share out its `devices`.
    """

    def __init__(
        self,
        model: Any,
        device: Device | int | str | None = None,
        precision: str = "fp32",
        seed: int | None = None,
        *,
        workers: int,
        devices: Sequence[int | str] | None = None,
        actor_options: Mapping[str, Any] | None = None,
        **trainer_options: Any,
    ) -> None:
        check_count("workers", workers)
        check_choices(devices)
        self._crew = _Crew(int(workers), devices, _ACTOR_OPTIONS | dict(actor_options or {}), precision)
        super().__init__(model, device, precision, seed, **trainer_options)

    step = _shared(Trainer.step)
    fit = _shared(Trainer.fit)

    def close(self) -> None:
        """Give the workers back to Ray. Another step starts new ones."""
        self._crew.dismiss()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class _Crew:
    def __init__(self, size: int, devices: Sequence[int | str] | None, options: dict[str, Any], precision: str) -> None:
        self._ray = import_ray()
        self._size, self._devices, self._options, self._precision = size, devices, options, precision
        self._actors: list[Any] = []
        self._mode: Pass | None = None
        self._frozen: Values = {}
        self._edits = -1
        self._recipe: Any = None

    def step(self, learner: Learner, batch: Batch) -> float:
        """Nothing changes until every worker has answered."""
        if not self._ray.is_initialized():  # or Ray would start a cluster by itself
            self.dismiss()
            raise InputError("Ray is not running. Call ray.init() first.")
        shards = list(_shards(batch, self._size))
        feeds = [learner.source.feed(shard) for _, shard in shards]
        mode = learner.source.pass_for("train", batch)
        moves = {*learner.source.trainable, *mode.updates}
        self._actors = self._actors or self._hire()
        self._publish(learner, mode, moves)
        moving = self._ray.put(learner.weights(moves.__contains__))
        shares = self._gather(
            [
                actor.share.remote([self._recipe], moving, feed, rank, learner.seed, learner.steps)
                for rank, (actor, feed) in enumerate(zip(self._actors, feeds, strict=False))
            ]
        )
        parts = [part for part, _ in shards]
        counted = {
            name: np.asarray(sum(x.counted[name] for x in shares), like.dtype) for name, like in mode.tallies.items()
        }
        learner.apply(mode, _mean([x.slopes for x in shares], parts), _mean([x.state for x in shares], parts), counted)
        return sum(x.loss * part for x, part in zip(shares, parts, strict=True))

    def dismiss(self) -> None:
        actors, self._actors, self._mode = self._actors, [], None
        for actor in actors if self._ray.is_initialized() else ():
            self._ray.kill(actor)

    def _hire(self) -> list[Any]:
        for option, resource in (("num_cpus", "CPU"), ("num_gpus", "GPU")):
            each, present = self._options.get(option) or 0, self._ray.cluster_resources().get(resource, 0)
            if each * self._size > present + 1e-6:  # Ray would wait for ever
                raise InputError(
                    f"{self._size} workers with {option}={each} do not fit a cluster that has {present:g}. "
                    f"Ask for fewer workers, lower {option} in actor_options, or add machines first."
                )
        actor = self._ray.remote(Worker).options(**self._options)
        return [actor.remote(self._devices) for _ in range(self._size)]

    def _publish(self, learner: Learner, mode: Pass, moves: set[str]) -> None:
        """The pass and the frozen weights are sent again only when they change, since the workers then compile."""
        if mode is self._mode and learner.edits == self._edits:
            return
        frozen = learner.weights(lambda name: name not in moves)
        if mode is not self._mode or any(x.tobytes() != self._frozen[name].tobytes() for name, x in frozen.items()):
            _refuse_unsplittable(learner.source.keras_model)
            self._recipe = self._ray.put(Recipe(mode, learner.source.trainable, learner.weights(), self._precision))
        self._mode, self._frozen, self._edits = mode, frozen, learner.edits

    def _gather(self, references: list[Any]) -> list[Share]:
        try:
            return list(self._ray.get(references))
        except self._ray.exceptions.RayError as error:
            if isinstance(cause := getattr(error, "cause", None), Error):
                raise cause from None
            self.dismiss()
            raise DeviceError(
                f"A Ray worker failed ({type(error).__name__}), so the step was not taken. "
                "Call fit again: it starts new workers, and goes on from its checkpoint."
            ) from error


def _shards(batch: Batch, most: int) -> Iterator[tuple[float, Batch]]:
    """Each with its part of the rows. None is empty."""
    rows = Arrays(batch, 1).samples
    count = min(most, rows)
    for n in range(count):
        span = slice(rows * n // count, rows * (n + 1) // count)
        yield (span.stop - span.start) / rows, Batch(*(map_nest(itemgetter(span), part) for part in batch))


def _mean(values: Sequence[Values], parts: Sequence[float]) -> dict[str, Data]:
    """Whole numbers, such as a generator's state, are the first worker's."""
    means = {}
    for name, first in values[0].items():
        means[name] = first
        if first.dtype.kind == "f":
            total = np.asarray(first * parts[0])
            for other, part in zip(values[1:], parts[1:], strict=True):
                total += other[name] * part
            means[name] = total
    return means


def _refuse_unsplittable(model: Any) -> None:
    if model is None:
        return
    if stateful := [layer.name for layer in model._flatten_layers() if getattr(layer, "stateful", False)]:
        raise UnsupportedError(f"The layer '{stateful[0]}' is stateful, so its batches cannot be split. Use a Trainer.")
    for loss in leaves(model.loss):
        if getattr(loss, "reduction", "mean") not in ("mean", "sum_over_batch_size"):
            raise UnsupportedError(
                f"The loss '{loss.name}' has reduction={loss.reduction!r}, so a batch's loss is not the mean of its "
                "shards'. Compile with the default reduction."
            )
