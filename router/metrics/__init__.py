"""What a router measures of its requests, and how that reaches Prometheus and OpenTelemetry."""

from baton.router.metrics.tracing import Metrics, Trace

__all__ = ["Metrics", "Trace"]
