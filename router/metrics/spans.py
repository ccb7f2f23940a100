"""Each request's stages as OpenTelemetry spans. They carry counts and names, and no text of a prompt or a reply."""

import importlib
import logging
import os
import threading
import time
from collections.abc import Mapping, Sequence

from baton.errors import StartupError
from baton.outputs import Span

_HTTP_PATH = "/v1/traces"
_TIMEOUT_S = 2
_QUEUE_SPANS = 16_384  # if this many wait to be sent, the next ones are dropped


def receiver_of(endpoint: str) -> tuple[str, str]:
    """Return the receiver's protocol, `grpc` or `http`, and its URL. OTLP's port for HTTP is 4318."""
    scheme, _, rest = endpoint.rstrip("/").rpartition("://")
    url = f"{'https' if scheme in ('https', 'grpcs') else 'http'}://{rest}"
    if url.endswith(_HTTP_PATH):
        return "http", url
    chosen = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")
    is_http = chosen.startswith("http") if chosen else url.endswith(":4318")
    if is_http and not scheme.startswith("grpc"):
        return "http", url + _HTTP_PATH
    return "grpc", url


def exporter_module(endpoint: str) -> str:
    """Return the name of the module that exports to this endpoint. Raise `StartupError` if it is not installed."""
    protocol, _ = receiver_of(endpoint)
    name = f"opentelemetry.exporter.otlp.proto.{protocol}.trace_exporter"
    try:
        importlib.import_module(name)
    except ImportError as error:
        raise StartupError(f"--otlp-traces-endpoint needs `pip install 'baton[otlp]'`: {error}") from error
    return name


class SpanSender:
    """Exports the spans of finished requests. A thread of the SDK's sends them, so no request waits for that."""

    def __init__(self, endpoint: str, model: str) -> None:
        exporter = importlib.import_module(exporter_module(endpoint)).OTLPSpanExporter
        from opentelemetry.sdk.resources import OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        logging.getLogger("opentelemetry").setLevel(logging.ERROR)  # otherwise each retry would be logged
        _, url = receiver_of(endpoint)
        resource = Resource.create({"service.name": "baton"}).merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(exporter(url, timeout=_TIMEOUT_S), _QUEUE_SPANS))
        self._tracer = self._provider.get_tracer("baton")
        self._model = model

    def send(
        self, traceparent: str, stages: Sequence[Span], facts: Mapping[str, str | int], error: BaseException | None
    ) -> None:
        """Queue one span for a request that has just ended, and one inside it for each of its stages."""
        from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        started_ns = time.time_ns() - int(1e9 * stages[-1].end_s)

        def at(seconds: float) -> int:
            return started_ns + int(1e9 * seconds)

        caller = TraceContextTextMapPropagator().extract({"traceparent": traceparent})
        attributes = {"gen_ai.request.model": self._model, **facts}
        whole = self._tracer.start_span("llm_request", caller, SpanKind.SERVER, attributes, start_time=started_ns)
        inside = set_span_in_context(whole)
        for stage in stages:
            worker = {"baton.worker": stage.worker} if stage.worker else {}
            span = self._tracer.start_span(stage.stage, inside, attributes=worker, start_time=at(stage.start_s))
            span.end(at(stage.end_s))
        if error:  # only its type is sent, because its message could quote a prompt
            whole.set_status(StatusCode.ERROR)
            whole.set_attribute("error.type", type(error).__name__)
        whole.end(at(stages[-1].end_s))

    def close(self) -> None:
        """Send the spans that still wait. This blocks for at most `_TIMEOUT_S`."""
        closing = threading.Thread(target=self._provider.shutdown, daemon=True)
        closing.start()
        closing.join(_TIMEOUT_S)
