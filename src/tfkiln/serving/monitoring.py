"""Prometheus's metrics, and what becomes of an exception in a request."""

import logging
from collections.abc import Iterator
from functools import cache
from typing import Any

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from tfkiln.errors import Error
from tfkiln.serving.messages import Code, RequestError
from tfkiln.serving.scheduling import Scheduler
from tfkiln.serving.versions import Registry

_BUCKETS = (0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30)
_LONGEST_MESSAGE = 2000


def as_refusal(error: Exception) -> tuple[Code, str]:
    """The message may quote the request, so it is cut short and made valid text."""
    if isinstance(error, Error):
        code = error.code if isinstance(error, RequestError) else Code.INVALID_ARGUMENT
        return code, str(error)[:_LONGEST_MESSAGE].encode(errors="backslashreplace").decode()
    if isinstance(error, MemoryError):
        return Code.RESOURCE_EXHAUSTED, "the request needs more memory than there is. Send smaller ones."
    logging.getLogger("tfkiln").error("a request met a bug in tfkiln", exc_info=error)
    return Code.INTERNAL, "the request met a bug in tfkiln. The server's log has the details."


class Metrics(Collector):
    def __init__(self, registry: Registry, scheduler: Scheduler) -> None:
        self._models, self._scheduler, self._registry = registry, scheduler, CollectorRegistry()
        labels = "model", "api", "method", "status"
        latency = Histogram(
            "tfkiln_request_seconds", "How long requests took.", labels, registry=self._registry, buckets=_BUCKETS
        )
        self._latency = cache(latency.labels)
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def observe(self, model: str, api: str, method: str, code: Code | None, seconds: float) -> None:
        """A name that no model has is left out, since clients could make up any number of them."""
        known = model if model in self._models.models or model == "default" else ""
        self._latency(known, api, method, code.name if code else "OK").observe(seconds)

    def collect(self) -> Iterator[Any]:
        yield GaugeMetricFamily(
            "tfkiln_pending_requests", "Requests that are waiting or running.", self._scheduler.pending
        )
        versions = GaugeMetricFamily("tfkiln_version_available", "1 if it takes traffic.", labels=["model", "version"])
        for name, model in self._models.models.items():
            for number, status in model.statuses().items():
                versions.add_metric([name, str(number)], status["state"] == "AVAILABLE")
        yield versions

    def text(self) -> bytes:
        return generate_latest(self._registry)
