"""The public face of a model on a device."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, Self, cast, get_args

from onnxcl.errors import DeviceError, FallbackWarning, InputError, UnsupportedError
from onnxcl.inference.explain import Explanation, explain
from onnxcl.inference.feeds import NodeArg, Port, accept_feed, check_names, random_feed
from onnxcl.inference.profile import Profile, profile
from onnxcl.inference.runner import Call, Fallen, Runner
from onnxcl.inference.values import detached, on_device, on_host
from onnxcl.operators.lower import NO_LOWERING, without_lowering
from onnxcl.operators.model import Model, ModelSource
from onnxcl.plan.target import Options
from onnxcl.plan.tiles import Precision
from onnxcl.runtime.device import Device, DeviceChoice, choose_device, link
from onnxcl.runtime.tuning import load_tiles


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
        fresh = {node.model.nodes[node.number].op_type: node for node in reversed(fallen)}
        listed = [f"{x.model.label(x.number)} ({x.reason})" for kind, x in fresh.items() if kind not in self._reported]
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
        device: DeviceChoice = None,
        precision: str = "fp32",
        fallback: str = "warn",
        shapes: Mapping[str, Sequence[int]] | None = None,
        threads: int | None = None,
        _options: Options | None = None,
    ) -> None:
        """`sess_options`, `providers` and `provider_options` are accepted as onnxruntime's are, and have no effect."""
        if precision not in get_args(Precision):
            raise InputError(f'precision must be "fp32", "tf32" or "fp16", not {precision!r}.')
        if fallback not in ("allow", "warn", "error"):
            raise InputError(f'fallback must be "allow", "warn" or "error", not {fallback!r}.')
        if threads is not None and (not isinstance(threads, Integral) or threads < 1):
            raise InputError(f"threads must be a positive whole number, or None for all cores, not {threads!r}.")
        self._model = parsed = Model(model)
        self.device: Device = choose_device(device)
        self._ports = {value.name: Port(value) for value in parsed.proto.graph.input}
        self._required = [value.name for value in parsed.inputs]
        self._outputs = [value.name for value in parsed.outputs]
        policy = FallbackPolicy(fallback)
        policy([Fallen(*node, NO_LOWERING) for node in without_lowering(parsed)])
        options = replace(_options or Options(), precision=cast(Precision, precision))
        target = replace(link(self.device).target(options), tuned=load_tiles(self.device) if options.tuned else {})
        self._runner: Runner | None = Runner(parsed, link(self.device), target, threads and int(threads), policy)
        self._stats = Stats(0, 0, 0)
        self._shapes = shapes
        if shapes is not None:
            self._run(random_feed(parsed.inputs, shapes), to_host=True)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: object = None
    ) -> list[Any]:
        """The named outputs, or all of them, as NumPy arrays."""
        if isinstance(output_names, str):
            raise InputError(f"Output names come in a list: pass [{output_names!r}], or None for all of them.")
        output_names = list(output_names or self._outputs)
        check_names(output_names, self._outputs, "output")
        results, _ = self._run(input_feed, to_host=True)
        return [self._own(name, on_host(results[name])) for name in output_names]

    def execute(self, feed: Mapping[str, Any], donate: Iterable[str] = ()) -> dict[str, Any]:
        """The outputs as Arrays, without waiting for them. The inputs named in `donate` may be overwritten.

        A sequence is a list of Arrays. Strings and maps, which no device can hold, come back as they do from `run`.
        """
        check_names([donate] if isinstance(donate, str) else donate or (), self._ports, "input")
        results, _ = self._run(feed, to_host=False)
        return {name: on_device(self._own(name, x), self.device) for name, x in results.items()}

    def explain(self, feed: Mapping[str, Any] | None = None) -> Explanation:
        """Run once, on made-up inputs if there is no `feed`, and say where each node ran."""
        return explain(self._model, self.device.name, self._run(self._or_made_up(feed), to_host=True)[1])

    def profile(self, feed: Mapping[str, Any] | None = None) -> Profile:
        """The device's time in each kernel: the median of a few runs, on made-up inputs if there is no `feed`."""
        return profile(self.device.name, self._run(self._or_made_up(feed), to_host=True, repeats=9)[1])

    def stats(self) -> Stats:
        return self._stats

    def get_inputs(self) -> list[NodeArg]:
        return [self._ports[name].describe() for name in self._required]

    def get_outputs(self) -> list[NodeArg]:
        return [Port(value).describe() for value in self._model.inferred_outputs]

    def get_modelmeta(self) -> ModelMetadata:
        proto = self._model.proto
        return ModelMetadata(
            producer_name=proto.producer_name,
            graph_name=proto.graph.name,
            graph_description=proto.graph.doc_string,
            domain=proto.domain,
            description=proto.doc_string,
            version=proto.model_version if proto.HasField("model_version") else 2**63 - 1,  # as onnxruntime has it
            custom_metadata_map={entry.key: entry.value for entry in proto.metadata_props},
        )

    def close(self) -> None:
        """Release the session's device memory. Arrays that it returned stay valid."""
        self._runner = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _open(self) -> Runner:
        if self._runner is None:
            raise InputError("This session is closed. Make a new one.")
        return self._runner

    def _or_made_up(self, feed: Mapping[str, Any] | None) -> Mapping[str, Any]:
        return random_feed(self._model.inputs, self._shapes) if feed is None else feed

    def _run(self, feed: Mapping[str, Any], *, to_host: bool, repeats: int = 0) -> tuple[dict[str, Any], list[Call]]:
        runner, feed = self._open(), accept_feed(feed, self._ports, self._required, self.device)
        try:
            results, calls = runner.run(feed, to_host=to_host, repeats=repeats)
        except MemoryError as error:
            raise DeviceError(f"The host ran out of memory ({error}). Try smaller inputs.") from None
        launches = sum(len(call.frame.launches) for call in calls)
        arena_bytes = sum(variant.executable.arena_bytes for variant in {call.variant for call in calls})
        self._stats = Stats(runner.kernels_built, launches, arena_bytes)
        return results, calls

    def _own(self, name: str, value: Any) -> Any:
        """A result is the caller's to keep, even when it is just an input or a weight."""
        return value if name in self._model.producers else detached(value)
