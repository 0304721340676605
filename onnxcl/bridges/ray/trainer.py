"""Data-parallel training on Ray's actors."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any, Self

from onnxcl.bridges.ray.devices import check_choices, import_ray
from onnxcl.bridges.ray.worker import Worker
from onnxcl.errors import DeviceError, Error, InputError
from onnxcl.runtime.opencl.device import Device
from onnxcl.training.batches import check_count
from onnxcl.training.data_parallel import Program, Shard
from onnxcl.training.source import Values
from onnxcl.training.trainer import Trainer

_ACTOR_OPTIONS = {"num_cpus": 1, "max_restarts": 3, "max_task_retries": 3}


class RayTrainer(Trainer):
    """A Trainer that splits each batch among `workers` Ray actors, and takes the steps that one process would.

    `device` is the driver's, for validation, the optimizer, and whatever else needs the whole batch. Each machine's
    workers share out its `devices`. With `local_batch_norm`, each worker normalises its own rows.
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
        local_batch_norm: bool = False,
        **trainer_options: Any,
    ) -> None:
        check_count("workers", workers)
        check_choices(devices)
        self._pool = _ActorPool(int(workers), devices, _ACTOR_OPTIONS | dict(actor_options or {}), local_batch_norm)
        super().__init__(model, device, precision, seed, **trainer_options)
        self._sync.state.workers = self._pool

    def close(self) -> None:
        """Give the workers back to Ray. Another step starts new ones."""
        self._pool.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class _ActorPool:
    def __init__(
        self, size: int, devices: Sequence[int | str] | None, options: dict[str, Any], local_batch_norm: bool
    ) -> None:
        self._ray = import_ray()
        self.size, self._devices, self._options = size, devices, options
        self.local_batch_norm = local_batch_norm
        self._actors: list[Any] = []
        self._stored = weakref.WeakKeyDictionary[Program, Any]()  # references into Ray's object store

    def run(self, program: Program, common: Values, shards: Sequence[Shard]) -> list[Values]:
        if not self._ray.is_initialized():  # or Ray would start a cluster by itself
            self.stop()
            raise InputError("Ray is not running. Call ray.init() first.")
        self._actors = self._actors or self._start()
        if program not in self._stored:
            self._stored[program] = self._ray.put(program)
        stored = self._ray.put(common)
        pairs = zip(self._actors, shards, strict=False)
        return self._gather([actor.run.remote([self._stored[program]], stored, shard) for actor, shard in pairs])

    def stop(self) -> None:
        actors, self._actors = self._actors, []
        self._stored.clear()
        if self._ray.is_initialized():
            for actor in actors:
                self._ray.kill(actor)

    def _start(self) -> list[Any]:
        for option, resource in (("num_cpus", "CPU"), ("num_gpus", "GPU")):
            each, present = self._options.get(option) or 0, self._ray.cluster_resources().get(resource, 0)
            if each * self.size > present + 1e-6:  # Ray would wait for ever
                raise InputError(
                    f"{self.size} workers with {option}={each} do not fit a cluster that has {present:g}. "
                    f"Ask for fewer workers, lower {option} in actor_options, or add machines first."
                )
        actor = self._ray.remote(Worker).options(**self._options)
        return [actor.remote(self._devices) for _ in range(self.size)]

    def _gather(self, references: list[Any]) -> list[Values]:
        try:
            return list(self._ray.get(references))
        except self._ray.exceptions.RayError as error:
            if isinstance(cause := getattr(error, "cause", None), Error):
                raise cause from None
            self.stop()
            raise DeviceError(
                f"A Ray worker failed ({type(error).__name__}), so the step was not taken. "
                "Call fit again: it starts new workers, and goes on from its checkpoint."
            ) from error
