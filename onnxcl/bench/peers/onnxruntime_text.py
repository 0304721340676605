"""A language model in onnxruntime on the CPU, with its cache kept as onnxruntime-genai keeps it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnxruntime import OrtValue

from onnxcl.bench.contestant import Conditions, Contestant
from onnxcl.bench.decoding import Decoder, answer, decoding
from onnxcl.bench.machine import cpu_threads
from onnxcl.bench.peers.onnxruntime import open_reference
from onnxcl.bench.results import plural
from onnxcl.bench.text import NEXT_TOKEN, Text
from onnxcl.bench.workload import Workload
from onnxcl.graph.dtypes import Data


def enter(workload: Workload, conditions: Conditions) -> list[Contestant]:
    text, threads = workload.text, conditions.threads or cpu_threads(conditions.device)
    assert text is not None
    session = open_reference(workload, threads, spinning=True, saturating=True)
    readers = {node.op_type for node in workload.model.graph.node if not text.presents.keys().isdisjoint(node.input)}
    decoder: Decoder
    if readers == {"GroupQueryAttention"}:
        decoder, how = SharedCache(session, text), "IOBinding, past and present in one buffer"
    else:
        decoder, how = GrowingCache(session, text), "each present as the next past"
    setup = f"{how}, {plural(threads, 'spinning thread')}"
    return [decoding("onnxruntime", ", ".join(session.get_providers()), setup, decoder, text)]


def expected_answer(workload: Workload, threads: int) -> list[Data]:
    assert workload.text is not None
    return answer(GrowingCache(open_reference(workload, threads), workload.text), workload.text)


class GrowingCache:
    def __init__(self, session: Any, text: Text) -> None:
        self._session, self._text = session, text
        self._outputs = [NEXT_TOKEN, "logits", *text.presents.values()]
        self._cache, self._length, self._logits = dict(text.empty_cache), 0, np.empty(0)

    def feed(self, tokens: Sequence[int]) -> int:
        feed = self._text.feed(tokens, self._length) | self._cache
        chosen, self._logits, *presents = self._session.run(self._outputs, feed)
        self._cache = dict(zip(self._text.presents, presents, strict=True))
        self._length += len(tokens)
        return int(chosen[0])

    def logits(self) -> Data:
        return np.array(self._logits[0, -1])

    def rewind(self, length: int) -> None:
        self._cache, self._length = {name: x[:, :, :length].copy() for name, x in self._cache.items()}, length


class SharedCache:
    def __init__(self, session: Any, text: Text) -> None:
        self._session, self._text, self._length = session, text, 0
        self._binding, self._chosen = session.io_binding(), np.zeros(1, np.int64)
        self._cache = text.zeroed_cache(text.capacity)  # the OrtValues only borrow these
        self._binding.bind_output("logits")
        self._binding.bind_ortvalue_output(NEXT_TOKEN, OrtValue.ortvalue_from_numpy(self._chosen))
        for past, present in text.presents.items():
            shared = OrtValue.ortvalue_from_numpy(self._cache[past])
            self._binding.bind_ortvalue_input(past, shared)
            self._binding.bind_ortvalue_output(present, shared)

    def feed(self, tokens: Sequence[int]) -> int:
        feed = self._text.feed(tokens, self._length)
        for name, x in feed.items():
            self._binding.bind_cpu_input(name, x)
        self._binding.bind_output("logits")  # anew, since its shape may change
        self._session.run_with_iobinding(self._binding)
        self._length += len(tokens)
        return int(self._chosen[0])

    def logits(self) -> Data:
        return np.array(self._binding.get_outputs()[0].numpy()[0, -1])

    def rewind(self, length: int) -> None:
        self._length = length
