"""A DataLoader as batches that can be taken up again at any place."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from onnxcl.errors import InputError
from onnxcl.training.batches import Batches, Stream, as_batch
from onnxcl.training.source import Batch
from onnxcl.training.torch.calls import Parameters


class Loader(Batches):
    """Each lap draws its shuffle and its augmentation from a seed of its own, whatever else has drawn from torch."""

    def __init__(self, loader: Any, parameters: Parameters, seed: int) -> None:
        self._loader, self._parameters, self._seed, self._laps = loader, parameters, seed, 0
        with suppress(TypeError):
            self.length, self.samples = len(loader), len(loader.dataset)

    def lap(self, start: int = 0, order: Sequence[int] | None = None) -> Stream:
        for item in itertools.islice(self._items(order), start, None):
            yield self._unpacked(item)

    def skip(self, laps: int) -> None:
        for _ in range(laps):  # it may have a generator of its own
            for _ in self._items(None):
                pass

    def _items(self, order: Sequence[int] | None) -> Iterator[Any]:
        seed = np.random.PCG64(list(order or (self._seed, self._laps))).random_raw()
        self._laps += 1
        state, items = torch.Generator().manual_seed(int(seed)).get_state(), None
        while True:
            with torch.random.fork_rng(devices=[]):
                torch.set_rng_state(state)
                items = iter(self._loader) if items is None else items
                item, state = next(items, None), torch.get_rng_state()
            if item is None:
                return
            yield item

    def _unpacked(self, item: Any) -> Batch:
        """The module's inputs come first, and the targets last. Only where `forward` has no room are there weights."""
        if not isinstance(item, list | tuple):
            return as_batch(item)
        if len(item) > 1 and isinstance(item[0], torch.Tensor):
            if len(item) == self._parameters.required:
                return as_batch(tuple(item))
            if len(item) > 2 and self._parameters.takes(len(item) - 1):
                return as_batch(tuple(item[:-1]), item[-1])
        if len(item) > 3:
            raise InputError(f"A batch has {len(item)} parts, which is more than the module's inputs and the targets.")
        return as_batch(*item)
