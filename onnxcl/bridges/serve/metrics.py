"""What the server tells Prometheus."""

from __future__ import annotations

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = [mantissa * 10.0**exponent for exponent in range(-3, 2) for mantissa in (1, 2.5, 5)]


class Metrics:
    """Labels hold only the names of served models, so that no request can add a series."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter("onnxcl_requests", "Inference requests.", ["model", "status"], registry=registry)
        self.pending = Gauge("onnxcl_pending_requests", "Waiting or running.", ["model"], registry=registry)
        self.held = Gauge("onnxcl_held_bytes", "Of unfinished uploads and replies.", ["model"], registry=registry)
        self.request_seconds = Histogram(
            "onnxcl_request_seconds", "From arrival to answer.", ["model"], buckets=_SECONDS, registry=registry
        )
        self._call_seconds = Histogram(
            "onnxcl_call_seconds", "The time of a call of the model.", ["model"], buckets=_SECONDS, registry=registry
        )
        sizes = [2**n for n in range(9)]
        self._batch_requests = Histogram(
            "onnxcl_batch_requests", "Requests in a call of the model.", ["model"], buckets=sizes, registry=registry
        )

    def count_call(self, model: str, requests: int, seconds: float) -> None:
        self._batch_requests.labels(model).observe(requests)
        self._call_seconds.labels(model).observe(seconds)
