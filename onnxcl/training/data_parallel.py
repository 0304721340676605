"""Data-parallel steps, whatever carries them: the driver's side, and a worker's."""

import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from onnxcl.engine.engine import Engine
from onnxcl.engine.variants import Variants, guard_bucket
from onnxcl.errors import UnsupportedError
from onnxcl.graph.dims import Dim, Expr, Symbol, assume, evaluate, hint, product, recording, same, size_symbol
from onnxcl.graph.dtypes import INT64, Data, element
from onnxcl.graph.graph import Graph
from onnxcl.graph.primitives import Conv, MatMul, Spec
from onnxcl.graph.sharding import Sharding
from onnxcl.graph.tensor import Tensor
from onnxcl.importer.model import Model
from onnxcl.plan.signature import Signature
from onnxcl.plan.target import Options
from onnxcl.runtime.array import plain
from onnxcl.runtime.frames import Frame
from onnxcl.runtime.opencl.device import Device
from onnxcl.runtime.stepper import Pending, Stepper, Variable
from onnxcl.training import step
from onnxcl.training.partition import Partition
from onnxcl.training.source import Values

_PLANS = 12  # that a worker keeps

Steps = TypeVar("Steps", bound="Stepper | ParallelStepper")


@dataclass(eq=False)
class Program:
    """What every worker computes in one round of a step. It holds no model, so a worker needs no TensorFlow."""

    partition: Partition
    symbols: Sequence[Expr]
    labels: Mapping[int, str]  # of the ONNX nodes
    options: Options
    wanted: Sequence[str]  # tensors of the cut
    weighed: Sequence[str]  # those whose cotangents are given


class Shard(NamedTuple):
    first: int
    rows: int
    sizes: Mapping[str, int]  # of the whole batch's symbols
    feed: Values


class Workers(Protocol):
    size: int
    local_batch_norm: bool  # whether each normalises its shard by the shard's own statistics

    def run(self, program: Program, common: Values, shards: Sequence[Shard]) -> list[Values]:
        """Each shard's `ShardRunner.run`. `common` is the feed that is the same for all."""


class ParallelStepper:
    """Stands in for the Stepper of a training step. Nothing changes until every worker has answered.

    Most losses are linear in the workers' sums, so the cotangents are known beforehand, and a step is one round.
    Otherwise a first round fetches what they depend on: a mask's count, say, or the embeddings of a contrastive loss.
    """

    def __init__(
        self,
        partition: Partition,
        update: step.Update,
        program: Callable[[Sequence[str], Sequence[str]], Program],
        build: Callable[[Graph], Stepper],
        variables: Mapping[str, Variable],
        workers: Workers,
    ) -> None:
        self._partition, self._variables, self._workers = partition, variables, workers
        cotangents = partition.cotangents()
        early = [name for name in partition.cut if name in cotangents.inputs]
        late = [name for name in partition.cut if name not in early]
        self._rounds = [program(early, ()), program(late, list(cotangents.outputs))]
        self._reads = {each: partition.inputs([*each.wanted, *each.weighed]) for each in self._rounds}
        self._cotangents = build(cotangents) if cotangents.outputs else None
        self._finish = build(partition.finish(partition.weights_behind(cotangents.outputs), update))

    def frame(self, sizes: Mapping[str, int]) -> tuple[Mapping[str, int], Frame | None, Frame]:
        return sizes, self._cotangents.frame(sizes) if self._cotangents else None, self._finish.frame(sizes)

    def step(self, frame: tuple[Mapping[str, int], Frame | None, Frame], feed: Values) -> Pending:
        sizes, between, last = frame
        self.settle()
        read = set[str]().union(*self._reads.values())
        values = {**feed, **{name: x.read().transpose(x.order) for name, x in self._variables.items() if name in read}}
        values |= self._round(self._rounds[0], sizes, values, {})
        cotangents = self._cotangents.step(between, values).result() if self._cotangents and between else {}
        values |= self._round(self._rounds[1], sizes, values, cotangents)
        return self._finish.step(last, values)

    def settle(self) -> None:
        self._finish.settle()

    def _round(self, program: Program, sizes: Mapping[str, int], values: Values, cotangents: Values) -> Values:
        if not (program.wanted or program.weighed):
            return {}
        partition, reads = self._partition, self._reads[program]
        rows, batch = evaluate(partition.sharding.rows, sizes), reads & partition.sharding.batch
        fewest = 2 if partition.sharding.has_local_sums else 1  # a row that is normalised by itself is all zeros
        count, shards = min(self._workers.size, rows // fewest) or 1, []
        for number in range(count):
            span = slice(rows * number // count, rows * (number + 1) // count)
            feed = {name: values[name][span] for name in batch}
            for name, x in cotangents.items():
                feed[step.gradient_name(name)] = x if partition.is_sum(name) else x[:, span]
            shards.append(Shard(span.start, span.stop - span.start, sizes, feed))
        results = self._workers.run(program, {name: values[name] for name in reads - batch}, shards)
        joined = {}
        for name in results[0]:
            parts = [result[name] for result in results]
            has_rows = name in partition.cut and not partition.is_sum(name)
            joined[name] = plain(np.concatenate(parts, 1) if has_rows else reduce(np.add, parts))
        return joined


def partitioned(
    graph: Graph, model: Model, feed: Mapping[str, Spec], trained: Sequence[str], local_batch_norm: bool
) -> Partition | None:
    """None if there is too little to share out."""
    rows = next((spec.shape[0] for spec in feed.values() if spec.shape), 1)
    if same(rows, 1):
        return None

    def is_batch_norm(x: Tensor) -> bool:
        nodes = [model.nodes[number] for number in x.origin]
        return any(node.op_type == "BatchNormalization" or step.BATCH_NORM in node.name for node in nodes)

    batch = {name for name, spec in feed.items() if same(spec.shape[:1], (rows,))}
    pending = {name for name in graph.inputs if name.startswith(step.PENDING)}
    sharding = Sharding(graph.nodes, rows, batch, pending, lambda x: local_batch_norm and is_batch_norm(x))
    work = {x: _multiplications(x) for x in graph.nodes}
    # The update, and metrics that read the updated weights, are no reason to give up the workers.
    coupled = {x: cause for x, cause in sharding.coupled.items() if cause.inputs}
    if 2 * sum(work[x] for x in coupled) > sum(work.values()):
        cause = coupled[max(coupled, key=work.__getitem__)]
        advice = " local_batch_norm=True lets each worker normalise its own rows." if is_batch_norm(cause) else ""
        warnings.warn(
            f"{' or '.join(map(model.label, cause.origin)) or 'The model'} combines the rows of a batch, and most of "
            f"the work comes after it, so the driver takes each step without the workers.{advice}",
            stacklevel=2,
        )
        return None
    partition = Partition(sharding, graph, trained)
    return partition if partition.cut else None


def _multiplications(x: Tensor) -> int:
    if isinstance(x.op, MatMul):
        return hint(x.size * x.inputs[0].shape[-1])
    return hint(x.size * product(x.inputs[1].shape[:-1])) if isinstance(x.op, Conv) else 0


def with_frame(stepper: Steps, sizes: dict[str, int]) -> tuple[tuple[Steps, Any], int]:
    """What `Variants` prepares for a step."""
    frame = stepper.frame(sizes)
    return (stepper, frame), len(frame.launches) if isinstance(frame, Frame) else 0


class ShardRunner:
    """A worker's side. It keeps nothing but plans between rounds."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._engines: dict[Options, Engine] = {}
        self._variants = Variants[Stepper, tuple[Stepper, Frame]](with_frame, _PLANS)

    def run(self, key: Hashable, load: Callable[[], Program], common: Values, shard: Shard) -> dict[str, Data]:
        """`key` names a program, of which `load` gives a copy."""
        # All that decides a plan, in the form that a signature matches.
        sizes = [size for _, size in sorted(shard.sizes.items())]
        call: dict[Any, Spec] = {key: Spec((shard.first, shard.rows, *sizes), INT64)}
        if (found := self._variants.find(call, {})) is None:
            self._variants.add(*self._compile(key, load(), shard))
            found = self._variants.find(call, {})
        assert found is not None, "a plan must fit the shard that it was compiled for"
        stepper, frame = found
        return stepper.step(frame, {name: plain(x) for name, x in {**common, **shard.feed}.items()}).result()

    def _compile(self, key: Any, program: Program, shard: Shard) -> tuple[Signature, Stepper]:
        if program.options not in self._engines:
            self._engines[program.options] = Engine(self._device, program.options)
        engine, symbols, span = self._engines[program.options], list(program.symbols), list[Dim](shard[:2])
        for symbol in symbols:  # the driver may have met them with other values
            ((atom,),) = symbol.terms
            assert isinstance(atom, Symbol)
            atom.hint = shard.sizes[atom.key]
        with recording() as guards:
            for place, size in enumerate(shard[:2]):
                if isinstance(program.partition.sharding.rows, Expr) and size > 1:
                    symbols.append(size_symbol(f"s{len(symbols)}", size))
                    span[place] = symbols[-1]
                    assume(symbols[-1] - 2)
            guard_bucket(engine.target, program.symbols)
            graph = program.partition.shard(span[0], span[1], program.wanted, program.weighed)
            if lacking := next((x for x in graph.nodes if element(x.dtype).compute in engine.target.lacking), None):
                raise UnsupportedError(f"A worker's device, {self._device.name}, has no {lacking.dtype} arithmetic.")
            stepper = engine.compile_step(graph, symbols, partial(step.blame, program.labels.__getitem__), {}, {})
        pattern = Spec((*span, *sorted(program.symbols, key=lambda symbol: symbol.key)), INT64)
        return Signature({key: pattern}, {}, tuple(guards)), stepper
