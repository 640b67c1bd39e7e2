"""Defines the metrics that the server reports to Prometheus. No label holds text that a caller chose."""

import os

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector

# If this environment variable names a folder, prometheus_client keeps every worker's metrics in it.
SHARED_FOLDER_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
_SECONDS_BUCKETS = 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 10


class ServerMetrics:
    """Counts and times the requests, batches and reloads of one worker process.

    The server reloads its model when the folder that holds the model changes.
    """

    def __init__(self) -> None:
        registry = CollectorRegistry()
        self._registry = registry
        self.requests = Counter(
            "recmodels_requests", "Answered requests", ["route", "status"], registry=registry
        )
        self.seconds = Histogram(
            "recmodels_request_seconds",
            "Time to answer",
            ["route"],
            buckets=_SECONDS_BUCKETS,
            registry=registry,
        )
        self.batch_sizes = Histogram(
            "recmodels_batch_requests",
            "Requests in one call of the model",
            buckets=[1, 2, 4, 8, 16, 32, 64],
            registry=registry,
        )
        self.reloads = Counter(
            "recmodels_reloads", "Changes of the folder's model", ["outcome"], registry=registry
        )

    def text(self) -> bytes:
        """Return the metrics in the text format of Prometheus, summed over all the workers."""
        if SHARED_FOLDER_VARIABLE not in os.environ:
            return generate_latest(self._registry)
        registry = CollectorRegistry()
        MultiProcessCollector(registry)
        return generate_latest(registry)
