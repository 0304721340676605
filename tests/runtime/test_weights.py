import mmap

import numpy as np

from onnxcl.runtime import weights as module
from onnxcl.runtime.opencl.context import open_context
from onnxcl.runtime.opencl.device import choose_device
from onnxcl.runtime.weights import Weights, upload
from onnxcl.storage.container import aligned_bytes


def test_a_view_of_a_file_is_laid_out_in_slabs_unless_a_stored_weight_equals_it(monkeypatch, tmp_path):
    monkeypatch.setattr(module, "_SLAB", 700)
    context, values = open_context(choose_device("cpu")), np.arange(2 * 1200, dtype=np.float32).reshape(2, 30, 40)
    values[1] = values[0]
    values[1, -1, -1] = -1
    values.tofile(path := tmp_path / "weights")
    with path.open("rb") as file:
        mapped = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), np.float32).reshape(values.shape)
    packed = aligned_bytes(4800).view(np.float32).reshape(40, 30)
    packed[...] = values[0].T
    known = Weights()
    stored = upload(context, packed, "its digest", known)
    other = upload(context, mapped[1].T, None, known)
    assert other is not stored and np.asarray(other.buffer.hostbuf).tobytes() == values[1].T.tobytes()
    assert upload(context, mapped[0].T, None, known) is stored
