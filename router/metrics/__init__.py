"""What a router measures of its requests, and what its workers report, for Prometheus."""

from baton.router.metrics.exposition import CONTENT_TYPE, Metrics
from baton.router.metrics.tracing import Trace

__all__ = ["CONTENT_TYPE", "Metrics", "Trace"]
