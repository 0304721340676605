"""onnxruntime as the reference for a model's results."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import EncodeError

from onnxcl.data.tensor_files import is_outside_numpy
from onnxcl.engine.isolation import Failure, Isolated, Recipe
from onnxcl.engine.values import on_host
from onnxcl.errors import UnsupportedError
from onnxcl.importer.protos import tensors_in
from onnxcl.storage.container import is_container
from onnxcl.tools.check.unsigned_products import with_unsigned_products

_OLD_IR = 10  # onnxruntime lags behind ONNX, and later versions only add types
_MOST_IN_MEMORY = 2**30  # bytes of weights, beyond which onnxruntime reads the file itself
_WIDENED = "onnxcl widened "


class Reference:
    """A model in onnxruntime on the CPU, without the graph rewrites that would change how it rounds."""

    def __init__(self, proto: onnx.ModelProto, path: str | os.PathLike[str] | None = None) -> None:
        """A model over 2 GB cannot be handed over in memory, so `path` says where it lies."""
        self._proto, self._path = proto, None if is_container(path) else path
        self._session = Isolated()

    def run(self, feed: Mapping[str, Any], like: Mapping[str, Any]) -> dict[str, Any]:
        """The outputs named in `like`. Those of a type that NumPy lacks come through float32, which holds them all."""
        narrow = [name for name, x in like.items() if isinstance(x, np.ndarray) and is_outside_numpy(x.dtype)]
        names = [_WIDENED + name if name in narrow else name for name in like]
        try:
            values = self._session.run(lambda: self._recipe(narrow), names, {n: on_host(x) for n, x in feed.items()})
        except Failure as failure:
            raise UnsupportedError(
                "onnxruntime cannot run this model, so there is nothing to check it against. "
                f"Run it unchecked, or try a newer onnxruntime. It says: {failure.message}"
            ) from None
        results = dict(zip(like, values, strict=True))
        return {name: x.astype(like[name].dtype) if name in narrow else x for name, x in results.items()}

    def _recipe(self, narrow: list[str]) -> Recipe:
        if self._path is not None and sum(tensor.ByteSize() for tensor in tensors_in(self._proto)) > _MOST_IN_MEMORY:
            return Recipe(str(Path(self._path).absolute()), is_reference=True)
        # Protobuf merges messages that are written end to end, which spares a copy of the weights.
        patch = onnx.ModelProto(ir_version=min(self._proto.ir_version, _OLD_IR))
        for name in narrow:
            patch.graph.node.append(onnx.helper.make_node("Cast", [name], [_WIDENED + name], to=onnx.TensorProto.FLOAT))
            patch.graph.output.add(name=_WIDENED + name)
        try:
            model = with_unsigned_products(self._proto).SerializeToString()
            return Recipe(model + patch.SerializeToString(), is_reference=True)
        except EncodeError:
            raise UnsupportedError(
                "A model over 2 GB can only be checked from its .onnx file. Pass that path."
            ) from None
