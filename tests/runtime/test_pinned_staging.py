from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from onnxcl.runtime.opencl.context import open_context
from onnxcl.runtime.opencl.device import choose_device
from onnxcl.runtime.opencl.driver import cl
from onnxcl.runtime.opencl.pinned_staging import PIECE, THREADS, PinnedStaging


@pytest.mark.parametrize("size", [1, PIECE, (THREADS + 1) * PIECE + 7])
def test_threads_that_share_the_staging_each_get_their_own_bytes(size):
    device = open_context(choose_device())
    staging = PinnedStaging(device.transfers)

    def round_trip(seed):
        data, buffer = np.random.default_rng(seed).integers(0, 256, size, np.uint8), device.allocate(size)
        by_driver, by_staging = np.zeros_like(data), np.zeros_like(data)
        staging.upload(device.queue, buffer, data)
        cl.enqueue_copy(device.queue, by_driver, buffer)
        staging.download(device.queue, by_staging, buffer)
        return np.array_equal(by_driver, data) and np.array_equal(by_staging, data)

    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(round_trip, range(6)))
