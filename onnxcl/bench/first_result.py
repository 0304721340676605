"""The program whose start is measured. It is run by its path, so that it imports only the runtime that it is given.

Its arguments are the runtime, the model, a folder with calls.pickle, and the session's options as JSON. That file has
the feed of each call, and for a language model the output that follows each input of its KV cache. It prints its peak
memory as soon as it has the last result, and then leaves the results in the folder.
"""

import json
import pickle
import sys
from pathlib import Path
from typing import Any


def peak_bytes() -> int:
    """The most physical memory that this process has held."""
    if sys.platform == "win32":
        import ctypes

        counters = (ctypes.c_size_t * 9)()  # PROCESS_MEMORY_COUNTERS, whose first two fields share a word
        ctypes.windll.psapi.GetProcessMemoryInfo(ctypes.c_void_p(-1), counters, ctypes.sizeof(counters))
        return int(counters[1])
    if sys.platform == "linux":  # where getrusage would count what the parent held
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _idle_driver_bytes(device: int) -> int:
    from onnxcl.runtime.opencl.context import open_context
    from onnxcl.runtime.opencl.device import choose_device

    before = peak_bytes()
    open_context(choose_device(device))
    return peak_bytes() - before


def _session(runtime: str, model: str, options: dict[str, Any]) -> Any:
    if runtime == "onnxcl":
        import onnxcl

        return onnxcl.InferenceSession(model, **options)
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = options["threads"]
    return onnxruntime.InferenceSession(model, settings, providers=["CPUExecutionProvider"])


def _last_logits(runtime: str, session: Any, feeds: list[dict[str, Any]], presents: dict[str, str]) -> list[Any]:
    """Those of each call's last token, on the host. The first feed holds the empty cache."""
    import numpy as np

    cache: dict[str, Any] = {}
    found, names = [], ["logits", *presents.values()]
    for feed in feeds:
        if runtime == "onnxcl":
            results = session.execute(feed | cache, donate=list(presents))
        else:
            results = dict(zip(names, session.run(names, feed | cache), strict=True))
        found.append(np.asarray(results["logits"])[0, -1].copy())
        cache = {past: results[present] for past, present in presents.items()}
    return found


def main(runtime: str, model: str, folder: str, options: str) -> None:
    if runtime == "driver":
        print("bytes", _idle_driver_bytes(json.loads(options)["device"]), flush=True)
        return
    feeds, presents = pickle.loads(Path(folder, "calls.pickle").read_bytes())
    session = _session(runtime, model, json.loads(options))
    outputs = _last_logits(runtime, session, feeds, presents) if presents else session.run(None, feeds[0])
    print("bytes", peak_bytes(), flush=True)
    Path(folder, "outputs.pickle").write_bytes(pickle.dumps(outputs))


if __name__ == "__main__":
    main(*sys.argv[1:])
