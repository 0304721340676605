"""Python runs this at the start of each process under `onnxcl exec`. It patches onnxruntime when that is imported.

The interpreter may be an older one, or one without onnxcl, and a process that never imports onnxruntime should not
notice anything. So nothing is imported early.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

SETTINGS = "_ONNXCL_EXEC"  # the variable that holds the arguments of patch_onnxruntime, as JSON


class _Finder:
    def __init__(self, settings: str) -> None:
        self._settings = settings

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "onnxruntime":
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if spec.loader is not None:
                    spec.loader = _Loader(spec.loader, self._settings)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    def __init__(self, loader: Any, settings: str) -> None:
        self._loader, self._settings = loader, settings

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        import json

        self._loader.exec_module(module)
        try:
            from onnxcl import patch_onnxruntime
        except ImportError as error:
            advice = "Install onnxcl for that Python."
            print(f"onnxcl: {sys.executable} stays on onnxruntime ({error}). {advice}", file=sys.stderr)
        else:
            patch_onnxruntime(**json.loads(self._settings))


def _start() -> None:
    if SETTINGS in os.environ:
        sys.meta_path.insert(0, _Finder(os.environ[SETTINGS]))
    # Step aside for the sitecustomize that this one hides. Children still find this one through PYTHONPATH.
    here = os.path.normcase(os.path.dirname(__file__))  # noqa: PTH120
    sys.path[:] = [entry for entry in sys.path if os.path.normcase(entry) != here]
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    _start()
