"""What the server tells Prometheus."""

from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = [mantissa * 10.0**exponent for exponent in range(-3, 2) for mantissa in (1, 2.5, 5)]
_COUNTS = [2**n for n in range(9)]


class Metrics:
    """The server's metrics. Labels hold only the names of served models, so that no request can add a series."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        by_model: dict[str, Any] = {"labelnames": ["model"], "registry": self.registry}
        timed: dict[str, Any] = by_model | {"buckets": _SECONDS}
        counted: dict[str, Any] = by_model | {"buckets": _COUNTS}
        self.requests = Counter("onnxcl_requests", "Inference requests.", ["model", "status"], registry=self.registry)
        self.pending = Gauge("onnxcl_pending_requests", "Waiting or running.", **by_model)
        self.held_bytes = Gauge("onnxcl_held_bytes", "Of unfinished uploads and replies.", **by_model)
        self.request_seconds = Histogram("onnxcl_request_seconds", "From arrival to answer.", **timed)
        self._call_seconds = Histogram("onnxcl_call_seconds", "The time of a call of the model.", **timed)
        self._batch_requests = Histogram("onnxcl_batch_requests", "Requests in a call of the model.", **counted)

    def count_call(self, model: str, requests: int, seconds: float) -> None:
        self._batch_requests.labels(model).observe(requests)
        self._call_seconds.labels(model).observe(seconds)
