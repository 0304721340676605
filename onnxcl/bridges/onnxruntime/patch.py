"""A session that stands in for onnxruntime's, so that programs written for that run on OpenCL."""

import functools
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Any
from weakref import WeakSet, proxy

from onnxcl.bridges.onnxruntime.binding import (
    HostBinding,
    extend_io_binding,
    from_ort_value,
    host_binding,
    to_ort_value,
)
from onnxcl.engine.feeds import NodeArg
from onnxcl.engine.source import Fallen
from onnxcl.errors import DeviceError, FallbackWarning, InputError, UnsupportedError
from onnxcl.importer.operator_sets import RANDOM
from onnxcl.inference.session import FallbackPolicy, InferenceSession, check_options
from onnxcl.runtime.entropy import numbered_keys
from onnxcl.runtime.opencl.device import Device, check_process, devices

# Under `onnxcl exec`, importing onnxruntime imports this module, so here that waits until a function is called.

# Inputs and outputs are in the host's memory, and that is what libraries conclude from this name.
_PROVIDER = "CPUExecutionProvider"
# These methods are not about the model, so onnxruntime's own code answers them.
DELEGATED = (
    *("create_ortvalue_from_shape_and_type", "release_captured_graph", "set_ep_dynamic_options"),
    *("get_tuning_results", "set_tuning_results", "end_profiling", "get_profiling_start_time_ns"),
)
_FORKED = "OpenCL does not survive fork. Start processes with multiprocessing's 'spawn' method."


@dataclass(frozen=True)
class _Patch:
    only: tuple[str, ...] = ()
    options: dict[str, Any] = field(default_factory=dict)

    def covers(self, path: str | None) -> bool:
        names = () if path is None else (path, Path(path).name, str(Path(path).absolute()))
        return not self.only or any(fnmatch(name, pattern) for name in names for pattern in self.only)


_patch = _Patch()
_announced: set[Device] = set()
_with_custom_operators = WeakSet[Any]()  # SessionOptions


def patch_onnxruntime(*, only: str | Sequence[str] = (), **session_options: Any) -> None:
    """Make `onnxruntime.InferenceSession` run models on OpenCL, with the options of `onnxcl.InferenceSession`.

    With `only`, a model whose path or file name matches none of those globs stays on onnxruntime.
    """
    import onnxruntime

    global _patch
    check_options(session_options)
    _patch = _Patch((only,) if isinstance(only, str) else tuple(only), session_options)
    onnxruntime.InferenceSession = PatchedSession
    _notice_custom_operators()


@functools.cache
def _notice_custom_operators() -> None:
    """A library may replace a standard operator, which neither the model nor the options would show."""
    from onnxruntime import SessionOptions

    register = SessionOptions.register_custom_ops_library

    @functools.wraps(register)
    def register_and_notice(self: Any, path: str, /) -> None:
        register(self, path)
        _with_custom_operators.add(self)

    SessionOptions.register_custom_ops_library = register_and_notice


class _SeededPolicy(FallbackPolicy):
    def __call__(self, fallen: Sequence[Fallen]) -> None:
        for node in fallen:
            if node.op_type in (*RANDOM, "Dropout"):
                raise UnsupportedError(f"The device cannot run {node.label}, and set_seed cannot reach the fallback.")
        super().__call__(fallen)


class PatchedSession(InferenceSession):
    """onnxcl's session with onnxruntime's signature and methods. What OpenCL cannot take goes to onnxruntime whole.

    From then on its methods call onnxruntime's: the loops below the class wrap them.
    """

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: Any = None,
        providers: Any = None,
        provider_options: Any = None,
        **keywords: Any,
    ) -> None:
        import onnxruntime

        of_subclass = set(vars(self))
        extend_io_binding()
        # An unpickled session brings its own, since the process that loads it may not be patched.
        self._patched_with: _Patch = keywords.pop("_patched_with", _patch)
        source = os.fspath(path_or_bytes) if isinstance(path_or_bytes, os.PathLike) else path_or_bytes
        self._model_path = source if isinstance(source, str) else None
        self._model_bytes = None if isinstance(source, str) else source
        self._source = str(Path(source).absolute()) if isinstance(source, str) else source
        self._given_options, self._configured = sess_options, None
        self._asked_for = {"providers": providers, "provider_options": provider_options, **keywords}
        self._providers, self._enable_fallback = [_PROVIDER], True
        self._provider_options: dict[str, dict[str, str]] = {_PROVIDER: {}}
        self._original: Any = None
        self._opening = threading.Lock()
        if not self._patched_with.covers(self._model_path):
            self._original = self._open_original()
        elif reason := self._obstacle():
            self._hand_over(reason)
        else:
            with self._or_hand_over():
                self._open_on_device(source)
        self._sess_options = sess_options or onnxruntime.SessionOptions()
        self._own_attributes = (set(vars(self)) - of_subclass) | {"_own_attributes"}

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        if self._is_on_device():
            with self._or_hand_over():
                feed = input_feed
                if isinstance(feed, Mapping):
                    feed = {name: from_ort_value(value) for name, value in feed.items()}
                return super().run(output_names, feed, run_options)
        return list(self._original.run(output_names, input_feed, run_options))

    def run_with_ort_values(
        self, output_names: Sequence[str] | None, input_dict_ort_values: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        if self._is_on_device():
            with self._or_hand_over():
                # Here and below, as in onnxruntime, a subclass's `run` is not called.
                results = PatchedSession.run(self, output_names, input_dict_ort_values, run_options)
                return list(map(to_ort_value, results))
        return list(self._original.run_with_ort_values(output_names, input_dict_ort_values, run_options))

    def run_with_ortvaluevector(
        self,
        run_options: Any,
        feed_names: Sequence[str],
        feeds: Any,
        fetch_names: Sequence[str],
        fetches: Any,
        fetch_devices: Any,
    ) -> None:
        from onnxruntime import OrtValue

        binding = HostBinding(list(self._ports), self._outputs)
        for name, value in zip(feed_names, feeds, strict=True):
            binding.bind_ortvalue_input(name, OrtValue(value))
        for number, name in enumerate(fetch_names):
            binding.bind_ortvalue_output(name, OrtValue(fetches[number]) if len(fetches) else None)
        binding.run(self._without_adapters(run_options))
        if not len(fetches):
            for value in binding.get_outputs_as_ortvaluevector():
                fetches.push_back(value)

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], None],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        run = self._without_adapters(run_options)

        def work(feed: Mapping[str, Any]) -> None:
            try:
                results, failure = run(output_names, feed), ""
            except Exception as error:  # the callback is the only one who can be told
                results, failure = [], str(error) or repr(error)
            callback(results, user_data, failure)

        threading.Thread(target=work, args=(dict(input_feed),)).start()

    def io_binding(self) -> Any:
        from onnxruntime import IOBinding

        return IOBinding(self)

    def run_with_iobinding(self, iobinding: Any, run_options: Any = None) -> None:
        if (binding := host_binding(iobinding)) is not None:
            binding.run(self._without_adapters(run_options))
        elif self._original is not None:
            self._original.run_with_iobinding(iobinding, run_options)
        else:
            raise InputError("This binding belongs to another session. Make one with this session's io_binding().")

    def get_overridable_initializers(self) -> list[NodeArg]:
        if self._origin.model.outline.ir_version < 4:  # back then every initializer had to be listed as an input
            return []
        others = {*self._required, *(self._configured.extra_inputs if self._configured else ())}
        return [port.describe() for name, port in self._ports.items() if name not in others]

    def get_input_memory_infos(self) -> list[Any]:
        return [self._seeds.probe.get_input_memory_infos()[0]] * len(self._required)

    def get_output_memory_infos(self) -> list[Any]:
        return [self._seeds.probe.get_output_memory_infos()[0]] * len(self._outputs)

    def get_input_epdevices(self) -> list[Any]:
        return [self._seeds.probe.get_input_epdevices()[0]] * len(self._required)

    def get_providers(self) -> list[str]:
        return self._providers

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return self._provider_options

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        self._asked_for |= {"providers": providers, "provider_options": provider_options}

    def get_session_options(self) -> Any:
        return self._sess_options

    def disable_fallback(self) -> None:
        """onnxruntime's fallback is from one provider to the next. onnxcl's own follows the `fallback` option."""
        self._enable_fallback = False

    def enable_fallback(self) -> None:
        self._enable_fallback = True

    def __getattr__(self, name: str) -> Any:
        """What onnxruntime's session has besides, such as a method that is newer than onnxcl."""
        if (original := vars(self).get("_original")) is not None:
            return getattr(original, name)
        from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession as Original

        if name.startswith("_") or not callable(getattr(Original, name, None)):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return _left_to_onnxruntime(name).__get__(self)

    def __getstate__(self) -> dict[str, Any]:
        """What opens the model again, and a subclass's attributes. SessionOptions cannot be pickled."""
        patch = self._patched_with
        if isinstance(device := patch.options.get("device"), Device):
            patch = replace(patch, options=patch.options | {"device": devices().index(device)})
        if patch.covers(self._model_path):  # a relative glob need not match the absolute path
            patch = replace(patch, only=())
        of_subclass = {name: value for name, value in vars(self).items() if name not in self._own_attributes}
        keywords = self._asked_for | {"_patched_with": patch}
        return {"source": self._model_with_options(), "keywords": keywords, "attributes": of_subclass}

    def __setstate__(self, state: dict[str, Any]) -> None:
        PatchedSession.__init__(self, state["source"], **state["keywords"])
        vars(self).update(state["attributes"])

    def _open_on_device(self, source: str | bytes) -> None:
        from onnxcl.inference.ort_probes import Seeds

        self._seeds = seeds = Seeds(self._given_options)
        this = proxy(self)  # a cycle would keep the device's memory until the next garbage collection
        draws = numbered_keys(lambda: seeds.new_key(this._origin))
        options = self._patched_with.options
        super().__init__(source, self._given_options, _draws=draws, _policy=_SeededPolicy, **options)
        if self.device not in _announced:
            _announced.add(self.device)
            print(f"onnxcl: running on {self.device.name} ({self.device.platform})", file=sys.stderr, flush=True)

    def _is_on_device(self) -> bool:
        if self._original is None and _is_forked():
            self._hand_over(_FORKED)
        return self._original is None

    def _host_binding(self) -> HostBinding | None:
        return HostBinding(list(self._ports), self._outputs) if self._original is None else None

    def _without_adapters(self, run_options: Any) -> Callable[[Sequence[str] | None, Mapping[str, Any]], list[Any]]:
        """A run for the methods in which onnxruntime, too, leaves adapters out and says so."""

        def run(output_names: Sequence[str] | None, feed: Mapping[str, Any]) -> list[Any]:
            if run_options is not None and self._adapter_weights(run_options):
                warnings.warn("As in onnxruntime, adapters count only in run and run_with_ort_values.", stacklevel=4)
            return PatchedSession.run(self, output_names, feed)

        return run

    def _model_with_options(self) -> str | bytes:
        """A model that gives this session's results without its SessionOptions."""
        from onnxcl.inference.ort_options import ConfiguredModel

        configured, options = self._configured, self._given_options
        if options is not None and options in _with_custom_operators:
            raise UnsupportedError("A session with a library of custom operators cannot be copied. Open another.")
        if options is not None and configured is None:
            configured = ConfiguredModel(self._source, options)
        return configured.serialized() if configured and configured.is_changed else self._source

    def _obstacle(self) -> str | None:
        """Why the model must go to onnxruntime, if that is known before it is read."""
        source, options = self._source, self._given_options
        has_ort_suffix = isinstance(source, str) and source.endswith(".ort")
        if has_ort_suffix or (isinstance(source, bytes) and source[4:8] == b"ORTM"):
            return "It is in onnxruntime's own format. Use the .onnx file that it was made from."
        if getattr(options, "optimized_model_filepath", ""):
            return "The program wants onnxruntime's optimised copy of it, through optimized_model_filepath."
        if options in _with_custom_operators:
            return "Its SessionOptions have a library of custom operators."
        return _FORKED if _is_forked() else None

    @contextmanager
    def _or_hand_over(self) -> Iterator[None]:
        try:
            yield
        except UnsupportedError as error:
            if self._patched_with.options.get("fallback") == "error":
                raise
            self._hand_over(str(error), stacklevel=5)

    def _hand_over(self, reason: str, stacklevel: int = 3) -> None:
        policy = self._patched_with.options.get("fallback", "warn")
        model = "A model" if self._model_path is None else repr(self._model_path)
        if policy == "error":
            raise UnsupportedError(f"{model} cannot run on the device. {reason}")
        with self._opening:
            if self._original is None:
                self._original = self._open_original()
                if policy == "warn":
                    message = f"{model} runs in onnxruntime instead of on the device. {reason}"
                    warnings.warn(message, FallbackWarning, stacklevel)

    def _open_original(self) -> Any:
        from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession as Original

        source, options = self._source, self._given_options
        if self._configured is not None:
            source, options = self._configured.for_onnxruntime(source)
        return Original(source, options, **self._asked_for)


def _left_to_onnxruntime(name: str) -> Callable[..., Any]:
    def method(self: PatchedSession, *arguments: Any, **keywords: Any) -> Any:
        if self._original is None and name not in DELEGATED:
            self._hand_over(f"The program calls {name}.")
        return getattr(self._original or self._seeds.probe, name)(*arguments, **keywords)

    return method


def _unless_handed_over(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def choose(self: PatchedSession, *arguments: Any, **keywords: Any) -> Any:
        if self._original is None:
            return method(self, *arguments, **keywords)
        return getattr(self._original, method.__name__)(*arguments, **keywords)

    return choose


_CHOOSE_FOR_THEMSELVES = ("run", "run_with_ort_values", "io_binding", "run_with_iobinding")
for _name in [*vars(PatchedSession), "get_inputs", "get_outputs", "get_modelmeta"]:
    if not _name.startswith("_") and _name not in _CHOOSE_FOR_THEMSELVES:
        setattr(PatchedSession, _name, _unless_handed_over(getattr(PatchedSession, _name)))
for _name in (*DELEGATED, "get_provider_graph_assignment_info"):
    setattr(PatchedSession, _name, _left_to_onnxruntime(_name))


def _is_forked() -> bool:
    try:
        check_process()
    except DeviceError:
        return True
    return False
