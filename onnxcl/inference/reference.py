"""onnxruntime as the judge of a model's results."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx

from onnxcl.errors import UnsupportedError
from onnxcl.inference.runner import on_host
from onnxcl.plan.container import is_container

_OLD_IR = 10  # onnxruntime lags behind ONNX, and later versions only add types
_WIDENED = "onnxcl widened "


class Reference:
    """A model in onnxruntime on the CPU, without the graph rewrites that would change how it rounds."""

    def __init__(self, proto: onnx.ModelProto, path: str | os.PathLike[str] | None = None) -> None:
        """A model over 2 GB cannot be handed over in memory, so `path` says where it lies."""
        self._proto, self._path = proto, None if is_container(path) else path
        self._session: Any = None

    def run(self, feed: Mapping[str, Any], like: Mapping[str, Any]) -> dict[str, Any]:
        """The outputs named in `like`. Those of a type that NumPy lacks come through float32, which holds them all."""
        narrow = [name for name, x in like.items() if isinstance(x, np.ndarray) and x.dtype.isbuiltin == 2]
        try:
            if self._session is None:
                self._session = self._open(narrow)
            names = [_WIDENED + name if name in narrow else name for name in like]
            results = dict(zip(like, self._session.run(names, {n: on_host(x) for n, x in feed.items()}), strict=True))
        except Exception as error:  # onnxruntime has no base class for its errors
            raise UnsupportedError(
                "onnxruntime cannot run this model, so there is nothing to check it against. "
                f"Run it unchecked, or try a newer onnxruntime. It says: {' '.join(str(error).split())[:400]}"
            ) from error
        return {name: x.astype(like[name].dtype) if name in narrow else x for name, x in results.items()}

    def _open(self, narrow: list[str]) -> Any:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        # By its full name, because onnxcl can stand in for onnxruntime.InferenceSession.
        session = onnxruntime.capi.onnxruntime_inference_collection.InferenceSession
        if self._path is not None and not narrow:
            try:
                return session(os.fspath(self._path), options, providers=["CPUExecutionProvider"])
            except Exception as error:
                if "IR version" not in str(error):
                    raise
        # Protobuf merges messages that are written end to end, which spares a copy of the weights.
        patch = onnx.ModelProto(ir_version=min(self._proto.ir_version, _OLD_IR))
        for name in narrow:
            patch.graph.node.append(onnx.helper.make_node("Cast", [name], [_WIDENED + name], to=onnx.TensorProto.FLOAT))
            patch.graph.output.add(name=_WIDENED + name)
        content = self._proto.SerializeToString() + patch.SerializeToString()
        return session(content, options, providers=["CPUExecutionProvider"])
