"""Whatever `fit` is given, as batches that can be taken up again at any place."""

import itertools
import math
import os
import zlib
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, Self, TypeAlias, TypeVar

import numpy as np

from onnxcl.errors import InputError
from onnxcl.graph.dtypes import Data
from onnxcl.training.source import Batch

Stream: TypeAlias = Generator[Batch, None, None]
Item = TypeVar("Item")
Result = TypeVar("Result")

THREADS = min(os.cpu_count() or 1, 8)
_INFINITE_CARDINALITY = -1  # as in tf.data


@dataclass(frozen=True)
class Lazy:
    """Stands for an array whose samples are made only when a batch needs them."""

    make: Callable[[Data], Data]  # from some of `keys`
    keys: Data

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, chosen: slice | Data) -> Self:
        return replace(self, keys=self.keys[chosen])

    def __array__(self, dtype: Any = None, copy: Any = None) -> Data:
        return np.asarray(self.make(self.keys), dtype)


class Batches(ABC):
    """A lap is one pass over all the data."""

    length: int | None = None  # batches in a lap
    samples: int | None = None
    is_endless = False

    @abstractmethod
    def lap(self, start: int = 0, order: Sequence[int] | None = None) -> Stream:
        """A lap from batch `start` on. `order` seeds a shuffle, where the data allows one."""

    def first(self) -> Batch:
        """The first batch, which the next lap gives again."""
        with closing(once(self, 1)) as batches:
            return next(batches)

    def fingerprint(self) -> int | None:
        """A checksum of a few samples, where they can be read without disturbing the data."""
        return None

    def skip(self, laps: int) -> None:  # noqa: B027
        """Bring data that has a state of its own to where that many laps would leave it."""


def batches_of(x: Any, y: Any = None, sample_weight: Any = None, batch_size: int | None = None) -> Batches:
    if batch_size is not None:
        check_count("batch_size", batch_size)
    if not _is_batched(x, y):
        return Arrays(as_batch(x, y, sample_weight), batch_size or 32)
    if y is not None or sample_weight is not None:
        raise InputError("x yields batches, so they must hold the targets and weights too: (x, y) or (x, y, weights).")
    if isinstance(x, Batches):
        return x
    return _Indexed(x) if hasattr(x, "__getitem__") and hasattr(x, "on_epoch_end") else _Iterated(x)


def validation_batches(data: Any, batch_size: int | None) -> Batches:
    if isinstance(data, tuple) or (isinstance(data, list) and not _is_batched(data, None)):
        return batches_of(*_named_parts(data, "validation_data"), batch_size)
    return batches_of(data, batch_size=batch_size)


def as_batch(x: Any, y: Any = None, sample_weight: Any = None) -> Batch:
    if x is None:
        raise InputError("There is no data: x is None. Pass arrays, or an iterable of batches.")
    return Batch(_arrays(x), _arrays(y), _arrays(sample_weight))


def check_count(name: str, value: Any, least: int = 1) -> None:
    if not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}.")


class Arrays(Batches):
    length: int
    samples: int

    def __init__(self, whole: Batch, batch_size: int) -> None:
        counts = {
            part: [len(leaf) if getattr(leaf, "ndim", 1) else 0 for leaf in leaves(nest)]
            for part, nest in zip(Batch._fields, whole, strict=True)
        }
        distinct = set(itertools.chain(*counts.values()))
        if len(distinct) > 1:
            listed = ", ".join(f"{part} has {' and '.join(map(str, n))}" for part, n in counts.items() if n)
            raise InputError(f"The arrays differ in their number of samples: {listed}. Give each one a row a sample.")
        if not any(distinct):
            raise InputError("There are no samples. Pass arrays with one sample in each row.")
        self._whole, self._size, self.samples = whole, batch_size, distinct.pop()
        self.length = math.ceil(self.samples / batch_size)

    def lap(self, start: int = 0, order: Sequence[int] | None = None) -> Stream:
        rows = None if order is None else shuffled(self.samples, order)

        def load(n: int) -> Batch:
            span = slice(n * self._size, (n + 1) * self._size)
            chosen = span if rows is None else rows[span]
            return map_batch(lambda leaf: np.asarray(leaf[chosen]), self._whole)

        lazy = any(isinstance(leaf, Lazy) for leaf in leaves(self._whole))
        return prefetched(load, range(start, self.length), THREADS if lazy else 0)

    def fingerprint(self) -> int:
        rows = np.linspace(0, self.samples - 1, 3, dtype=int)
        samples = [np.asarray(leaf[rows]) for leaf in leaves(self._whole)]
        return zlib.crc32(b"".join(repr(x.tolist()).encode() if x.dtype == object else x.tobytes() for x in samples))

    def split(self, fraction: float, batch_size: int | None) -> tuple["Arrays", "Arrays"]:
        """As in Keras, the last samples are the ones that are set aside."""
        at = split_point(self.samples, fraction)
        first = map_batch(lambda leaf: leaf[:at], self._whole)
        last = map_batch(lambda leaf: leaf[at:], self._whole)
        return Arrays(first, self._size), Arrays(last, batch_size or self._size)


def split_point(samples: int, fraction: float) -> int:
    if not isinstance(fraction, Real) or not 0 < fraction < 1:
        raise InputError(f"validation_split must be a fraction between 0 and 1, not {fraction!r}.")
    at = math.floor(samples * (1.0 - fraction))
    if not 0 < at < samples:
        raise InputError(f"validation_split={fraction} of {samples} samples leaves one side empty. Give more data.")
    return at


class _Indexed(Batches):
    """Keras's PyDataset, whose batches are asked for by number."""

    def __init__(self, data: Any) -> None:
        self._data = data
        self.length = data.num_batches if hasattr(data, "num_batches") else len(data)
        self.is_endless = self.length is None

    def lap(self, start: int = 0, order: Sequence[int] | None = None) -> Stream:
        self._begin()
        numbers: Iterable[int] = itertools.count(start)
        if self.length is not None:
            numbers = range(start, self.length) if order is None else shuffled(self.length, order)[start:].tolist()
        # Data that asks for processes has not promised to be safe in threads.
        workers = 1 if getattr(self._data, "use_multiprocessing", False) else getattr(self._data, "workers", 1)
        yield from prefetched(lambda n: _unpacked(self._data[n]), numbers, workers if workers > 1 else 0)
        self._data.on_epoch_end()

    def first(self) -> Batch:
        return _unpacked(self._data[0])

    def skip(self, laps: int) -> None:
        for _ in range(laps):
            self._begin()
            self._data.on_epoch_end()

    def _begin(self) -> None:
        if hasattr(self._data, "on_epoch_begin"):
            self._data.on_epoch_begin()


class _Iterated(Batches):
    """A list of batches, a generator, tf.data and the like. Only reading it again brings it back to a place."""

    def __init__(self, data: Any) -> None:
        self._data = data
        self._begun: Iterable[Any] | None = None  # a lap that `first` has looked into
        with suppress(TypeError):
            self.length = len(data)
        self.is_endless = hasattr(data, "cardinality") and int(data.cardinality()) == _INFINITE_CARDINALITY

    def lap(self, start: int = 0, order: Sequence[int] | None = None) -> Stream:
        for item in itertools.islice(self._next_lap(), start, None):
            yield _unpacked(item)

    def first(self) -> Batch:
        items = iter(self._next_lap())
        if not (head := list(itertools.islice(items, 1))):
            raise ran_dry()
        self._begun = itertools.chain(head, items)
        return _unpacked(head[0])

    def skip(self, laps: int) -> None:
        for _ in range(laps):
            deque(self._next_lap(), maxlen=0)

    def _next_lap(self) -> Iterable[Any]:
        begun, self._begun = self._begun, None
        return self._data if begun is None else begun


def check_ends(batches: Batches, steps: int | None, name: str) -> None:
    if steps is not None:
        check_count(name, steps)
    elif batches.is_endless:
        raise InputError(f"The data never ends. Pass {name} to say how many batches to take.")


def once(batches: Batches, steps: int | None) -> Stream:
    """One lap in order, or its first `steps` batches."""
    empty = True
    with closing(batches.lap()) as lap:
        for batch in itertools.islice(lap, steps):
            empty = False
            yield batch
    if empty:
        raise ran_dry()


def ran_dry() -> InputError:
    return InputError(
        "The data has no batches left. A generator can be read only once: pass something that can be read again, "
        "such as a list or a tf.data.Dataset, or let it repeat and pass steps_per_epoch or validation_steps."
    )


def class_weigher(class_weight: Any) -> Callable[[Batch], Batch]:
    """A function that gives each sample its class's weight. A class that is not named weighs 1."""
    try:
        table = {int(key): float(value) for key, value in class_weight.items()}
    except (AttributeError, TypeError, ValueError):
        raise InputError("class_weight must map class numbers to weights, such as {0: 1.0, 1: 5.0}.") from None

    def weigh(batch: Batch) -> Batch:
        if batch.sample_weight is not None:
            raise InputError("Both class_weight and sample weights were given. Multiply them into sample weights.")
        y = batch.y
        if not isinstance(y, np.ndarray) or y.size != len(y) * (y.shape[-1] if y.ndim > 1 else 1):
            raise InputError("class_weight needs one output, with one class for each sample. Use sample_weight.")
        y = y.reshape(len(y), -1)
        classes = y.argmax(1) if y.shape[1] > 1 else np.rint(y[:, 0])
        return batch._replace(sample_weight=np.array([table.get(n, 1.0) for n in classes.tolist()], np.float32))

    return weigh


def prefetched(work: Callable[[Item], Result], items: Iterable[Item], threads: int) -> Generator[Result, None, None]:
    """`map`, in order, with threads that keep a few results ready."""
    if not threads:
        yield from map(work, items)
        return
    pool = ThreadPoolExecutor(threads, "onnxcl-data")
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def map_batch(change: Callable[[Any], Any], batch: Batch) -> Batch:
    return Batch(*map_nest(change, batch))


def map_nest(change: Callable[[Any], Any], nest: Any) -> Any:
    if isinstance(nest, dict):
        return {key: map_nest(change, item) for key, item in nest.items()}
    if isinstance(nest, list | tuple):
        items = [map_nest(change, item) for item in nest]
        return items if isinstance(nest, list) else tuple(items)
    return None if nest is None else change(nest)


def leaves(nest: Any) -> Iterator[Any]:
    if isinstance(nest, dict | list | tuple):
        for item in nest.values() if isinstance(nest, dict) else nest:
            yield from leaves(item)
    elif nest is not None:
        yield nest


def shuffled(count: int, order: Sequence[int]) -> Data:
    # NumPy promises that a bit generator's stream never changes, but not that `permutation` stays as it is.
    return np.argsort(np.random.PCG64(list(order)).random_raw(count), kind="stable")


def _is_batched(x: Any, y: Any) -> bool:
    if isinstance(x, list):
        return y is None and bool(x) and all(isinstance(item, tuple) for item in x)
    if isinstance(x, str | bytes | os.PathLike):
        raise InputError(f"The data is the path {x!r}. Read it with onnxcl.load_dataset, and pass the arrays.")
    if isinstance(x, tuple | Mapping | range) or hasattr(x, "__array__"):
        return False
    return isinstance(x, Iterable | Batches) or hasattr(x, "on_epoch_end")


def _named_parts(parts: Sequence[Any], what: str) -> Batch:
    if not 1 <= len(parts) <= 3:
        raise InputError(f"{what} must be (x, y) or (x, y, sample_weight), but it has {len(parts)} parts.")
    return Batch(*parts)


def _unpacked(item: Any) -> Batch:
    return as_batch(*_named_parts(item, "A batch")) if isinstance(item, list | tuple) else as_batch(item)


def _arrays(nest: Any) -> Any:
    """Other libraries' tensors, and lists of numbers, as NumPy arrays."""
    if nest is None or isinstance(nest, np.ndarray | Lazy):
        return nest
    if isinstance(nest, Mapping):
        return {key: _arrays(item) for key, item in nest.items()}
    if isinstance(nest, list | tuple) and _holds_arrays(nest):
        items = [_arrays(item) for item in nest]
        return items if isinstance(nest, list) else tuple(items)
    try:
        return np.asarray(nest.detach().cpu() if hasattr(nest, "detach") else nest)  # as PyTorch's tensors need
    except (ValueError, TypeError) as error:
        raise InputError(f"A {type(nest).__name__} in the data is no rectangular array: {error}") from None


def _holds_arrays(items: Sequence[Any]) -> bool:
    first = items[0] if items else 0
    if isinstance(first, list | tuple):
        return _holds_arrays(first)
    return first is None or isinstance(first, Mapping | Lazy) or len(getattr(first, "shape", ())) > 0
