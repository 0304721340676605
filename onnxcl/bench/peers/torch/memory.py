"""How much memory a call takes from PyTorch's allocator."""

import os
from collections.abc import Callable
from itertools import accumulate

import torch
from torch.profiler import ProfilerActivity, profile


def peak_rise(call: Callable[[], object], device: torch.device) -> int:
    """The most bytes that it holds at once, beyond those held before. It must free whatever it allocates."""
    if device.type == "cuda":
        call()  # cuDNN's trials and cuBLAS's workspace belong to a first call alone
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return int(torch.cuda.max_memory_allocated(device) - before)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # above all its messages, which go to stderr
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        call()
    # The raw events, since `profiler.events()` nets each operator's allocations against its frees.
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return int(max(accumulate((event.nbytes() for event in events), initial=0)))
