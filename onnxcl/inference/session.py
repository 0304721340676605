"""The public face of a model on a device."""

from __future__ import annotations

import inspect
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from numbers import Integral
from typing import TYPE_CHECKING, Any, Self, cast

from onnxcl.engine.archive import save
from onnxcl.engine.donation import donation
from onnxcl.engine.engine import Engine
from onnxcl.engine.feeds import NodeArg, accept_feed, listed_names, random_feed
from onnxcl.engine.planner import Call
from onnxcl.engine.runner import Runner
from onnxcl.engine.source import Fallen, open_source
from onnxcl.engine.values import detached, on_device, on_host
from onnxcl.errors import DeviceError, FallbackWarning, InputError, UnsupportedError
from onnxcl.inference.streaming import stream
from onnxcl.plan.target import Options, check_precision
from onnxcl.runtime.entropy import numbered_keys
from onnxcl.runtime.opencl.device import Device, DeviceChoice, choose_device

# These are imported where they are used, since a start from stored plans does without them.
if TYPE_CHECKING:
    from onnxcl.importer.model import ModelSource
    from onnxcl.inference.explain import Explanation
    from onnxcl.inference.ort_options import ConfiguredModel
    from onnxcl.inference.ort_probes import Adapters
    from onnxcl.inference.profile import Profile
    from onnxcl.inference.replicas import Replicas


@dataclass(frozen=True)
class Stats:
    kernels_built: int  # from source, by this session
    launches: int  # in the latest call
    arena_bytes: int  # for the intermediate tensors of the latest call


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


class FallbackPolicy:
    """Allows, reports once, or refuses each kind of node that runs on the CPU."""

    def __init__(self, policy: str) -> None:
        self._policy = policy
        self._reported: set[str] = set()

    def __call__(self, fallen: Sequence[Fallen]) -> None:
        fresh = {node.op_type: node for node in reversed(fallen)}
        listed = [f"{x.label} ({x.reason})" for kind, x in fresh.items() if kind not in self._reported]
        if not listed or self._policy == "allow":
            return
        nodes = "; ".join(reversed(listed))
        if self._policy == "error":
            raise UnsupportedError(f'The device cannot run: {nodes}. Pass fallback="warn" to use the CPU for that.')
        self._reported.update(fresh)
        warnings.warn(f"Running on the CPU instead of the device: {nodes}.", FallbackWarning, stacklevel=3)


class InferenceSession:
    """An ONNX model on an OpenCL device. The first call with new shapes compiles; later calls replay."""

    def __init__(
        self,
        model: ModelSource,
        sess_options: object = None,
        providers: object = None,
        provider_options: object = None,
        *,
        device: DeviceChoice | Sequence[DeviceChoice] = None,
        precision: str = "fp32",
        fallback: str = "warn",
        shapes: Mapping[str, Sequence[int]] | None = None,
        threads: int | None = None,
        _options: Options | None = None,
        _draws: Iterator[int] | None = None,
        _policy: type[FallbackPolicy] = FallbackPolicy,
    ) -> None:
        """The weights and sizes in onnxruntime's `sess_options` count. The providers and their options do not."""
        options = replace(_options or Options(), precision=check_precision(precision))
        if fallback not in ("allow", "warn", "error"):
            raise InputError(f'fallback must be "allow", "warn" or "error", not {fallback!r}.')
        if threads is not None and (not isinstance(threads, Integral) or threads < 1):
            raise InputError(f"threads must be a positive whole number, or None for all cores, not {threads!r}.")
        self._sess_options = sess_options
        self._configured: ConfiguredModel | None = None
        self._adapters: Adapters | None = None
        if sess_options is not None:
            from onnxcl.inference import ort_options

            self._configured = ort_options.ConfiguredModel(model, sess_options)
        self._origin = source = self._configured.source if self._configured else open_source(model)
        chosen = list(map(choose_device, cast(Any, device if isinstance(device, list | tuple) else [device])))
        if not chosen:
            raise InputError("The list of devices is empty. Name at least one, or pass None for the best.")
        self.device: Device = chosen[0]
        self._ports, self._required, self._outputs = source.ports, source.required, source.outputs
        self._computes_all = source.computed.issuperset(source.outputs)
        policy = _policy(fallback)
        policy(source.without_lowering)
        draws = _draws or numbered_keys()  # shared, or replicas would draw the same numbers
        threads = None if threads is None else int(threads)
        self._runners = [Runner(source, Engine(each, options, threads, draws), policy) for each in chosen]
        self._replicas: Replicas | None = None
        if len(chosen) > 1:
            from onnxcl.inference import replicas

            self._replicas = replicas.Replicas(source, self._runners)
        self._latest: list[Call] = []
        self._last_stats = Stats(0, 0, 0)
        self._shapes = shapes
        if shapes is not None:
            self._dispatch(self._accept(self._or_made_up(None)), to_host=True)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: object = None
    ) -> list[Any]:
        """The named outputs, or all of them, as NumPy arrays. onnxruntime's `run_options` may bring LoRA adapters."""
        if isinstance(output_names, str):
            raise InputError(f"Output names come in a list: pass [{output_names!r}], or None for all of them.")
        if output_names is not None:
            output_names = listed_names(output_names, self._outputs, "output")
        if run_options is not None and isinstance(input_feed, Mapping):
            input_feed = {**input_feed, **self._adapter_weights(run_options)}
        results, calls = self._dispatch(self._accept(input_feed), to_host=True)
        if self._are_fresh(calls):
            return [results[name] for name in output_names or self._outputs]
        return [self._own(name, on_host(results[name])) for name in output_names or self._outputs]

    def execute(self, feed: Mapping[str, Any], donate: Iterable[str] = ()) -> dict[str, Any]:
        """The outputs as Arrays, without waiting for them. The Arrays named in `donate` may not be used again.

        A sequence is a list of Arrays. Strings and maps, which no device can hold, come back as they do from `run`.
        """
        names = listed_names([donate] if isinstance(donate, str) else donate or (), self._ports, "input")
        values = self._accept(feed)
        if names and self._replicas is None:
            if len(set(map(id, values.values()))) < len(values):  # one array under two names must not be overwritten
                values |= {name: detached(values[name]) for name in names if name in values}
            values |= donation(names)
        results, calls = self._dispatch(values, to_host=False)
        if self._are_fresh(calls) and self._replicas is None:
            return results
        return {name: on_device(self._own(name, x), self.device) for name, x in results.items()}

    def stream(self, feeds: Iterable[Mapping[str, Any]], depth: int = 2) -> Iterator[list[Any]]:
        """What `run` gives for each feed, in order, with up to `depth` calls in flight. Each feed is copied."""
        if not isinstance(depth, Integral) or depth < 1:
            raise InputError(f"depth must be a positive whole number, not {depth!r}.")
        if isinstance(feeds, Mapping) or not isinstance(feeds, Iterable):
            raise InputError(f"A stream takes a list or a generator of feeds, not {type(feeds).__name__}.")
        if self._replicas is not None:
            return (InferenceSession.run(self, None, feed) for feed in feeds)

        def start(feed: dict[str, Any]) -> list[Any]:
            results, _ = self._dispatch(feed, to_host=False)
            return [self._own(name, results[name]) for name in self._outputs]

        return stream(map(self._accept, feeds), start, self._open()[0].context, int(depth))

    def explain(self, feed: Mapping[str, Any] | None = None) -> Explanation:
        """Run once, on made-up inputs if there is no `feed`, and say where each node ran."""
        from onnxcl.inference.explain import explain

        _, calls = self._dispatch(self._accept(self._or_made_up(feed)), to_host=True, whole=True)
        return explain(self._origin.model, self.device.name, calls)

    def profile(self, feed: Mapping[str, Any] | None = None) -> Profile:
        """The device's time in each kernel: the median of a few runs, on made-up inputs if there is no `feed`."""
        from onnxcl.inference.profile import profile

        runner = self._open()[0].unjoined()
        return profile(runner.context, runner.run(self._accept(self._or_made_up(feed)), to_host=True, repeats=9)[1])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model and the plans compiled so far to one file, which a session opens like a model."""
        source, stages = self._origin, [stage for runner in self._open() for stage in runner.stages()]
        if self._configured is not None and self._configured.overrides():  # the plans hold the earlier weights
            source, stages = open_source(self._configured.serialized()), []
        save(path, source, stages)

    def stats(self) -> Stats:
        calls, runners = self._latest, self._runners
        if not runners:
            return self._last_stats
        return Stats(
            kernels_built=sum(runner.kernels_built for runner in runners),
            launches=sum(len(call.frame.launches) for call in calls),
            arena_bytes=sum(variant.executable.arena_bytes for variant in {call.variant for call in calls}),
        )

    def get_inputs(self) -> list[NodeArg]:
        return [self._ports[name].describe() for name in self._required]

    def get_outputs(self) -> list[NodeArg]:
        return [port.describe() for port in self._origin.results]

    def get_modelmeta(self) -> ModelMetadata:
        return ModelMetadata(**deepcopy(self._origin.metadata))

    def close(self) -> None:
        """Release the session's device memory. Arrays that it returned stay valid."""
        self._last_stats = InferenceSession.stats(self)
        runners, self._runners, self._replicas, self._latest = self._runners, [], None, []
        for runner in runners:
            runner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _open(self) -> list[Runner]:
        if not (runners := self._runners):
            raise InputError("This session is closed. Make a new one.")
        runners[0].context.check()  # before any lock, which a fork may have left taken
        return runners

    def _or_made_up(self, feed: Mapping[str, Any] | None) -> Mapping[str, Any]:
        return random_feed([self._ports[name] for name in self._required], self._shapes) if feed is None else feed

    def _accept(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        self._open()
        accepted = accept_feed(feed, self._ports, self._required, self.device)
        return accepted if self._configured is None else self._configured.overrides() | accepted

    def _adapter_weights(self, run_options: object) -> dict[str, Any]:
        if self._adapters is None:
            from onnxcl.inference import ort_probes

            self._adapters = ort_probes.Adapters(self._origin, self._sess_options)
        return self._adapters.active_in(run_options)

    def _dispatch(
        self, feed: dict[str, Any], *, to_host: bool, whole: bool = False
    ) -> tuple[dict[str, Any], list[Call]]:
        """With `whole`, the first device takes all of the batch."""
        replicas, runner = self._replicas, self._open()[0]
        try:
            if replicas is None or whole:
                results, calls = runner.run(feed, to_host=to_host)
            else:
                results, calls = replicas.run(feed)
        except MemoryError as error:
            raise DeviceError(f"The host ran out of memory ({error}). Try smaller inputs.") from None
        self._latest = calls if self._runners else []
        return results, calls

    def _are_fresh(self, calls: Sequence[Call]) -> bool:
        """Whether a run's results all come straight from its kernels."""
        return self._computes_all and len(calls) == 1 and not calls[0].variant.tasks

    def _own(self, name: str, value: Any) -> Any:
        """A result is the caller's to keep, even when it is just an input or a weight."""
        return value if name in self._origin.computed else detached(value)


def check_options(session_options: Iterable[str]) -> None:
    """For functions that pass their keywords on to a session."""
    parameters = inspect.signature(InferenceSession).parameters.values()
    known = [p.name for p in parameters if p.kind is p.KEYWORD_ONLY and not p.name.startswith("_")]
    if unknown := [name for name in session_options if name not in known]:
        raise InputError(f"A session has no option {unknown[0]!r}. Its options are: {', '.join(known)}.")
