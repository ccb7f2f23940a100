"""What a router measures of its requests, and what its workers report, for Prometheus."""

from router.metrics.exposition import CONTENT_TYPE, Metrics
from router.metrics.tracing import Trace

__all__ = ["CONTENT_TYPE", "Metrics", "Trace"]
