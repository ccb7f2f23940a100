"""Spans, as a receiver that speaks OTLP gets them."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc

from baton import SamplingParams
from baton.client import generate_request
from baton.router.metrics.spans import receiver_of
from tests.support.clusters import in_process, run, wait_for
from tests.support.faults import sever

TRACE_ID = "0af7651916cd43dd8448eb211c80319c"
CALLER_ID = "b7ad6b7169203331"
TRACEPARENT = f"00-{TRACE_ID}-{CALLER_ID}-01"


@pytest.fixture(autouse=True)
def prompt_export(monkeypatch):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "20")


@contextmanager
def over_grpc(exports):
    class Receiver(otlp_grpc.TraceServiceServicer):
        def Export(self, request, context):
            exports.append(request)
            return otlp.ExportTraceServiceResponse()

    server = grpc.server(ThreadPoolExecutor(1))
    otlp_grpc.add_TraceServiceServicer_to_server(Receiver(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    yield f"grpc://127.0.0.1:{port}"
    server.stop(None)


@contextmanager
def over_http(exports):
    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            exports.append(otlp.ExportTraceServiceRequest.FromString(body))
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1/traces"
        server.shutdown()


def spans_of(exports):
    """The request's own, then its stages."""

    def spans():
        scopes = [scope for export in exports for each in export.resource_spans for scope in each.scope_spans]
        return [span for scope in scopes for span in scope.spans]

    (whole,) = wait_for(lambda: [span for span in spans() if span.name == "llm_request"])
    return whole, sorted((span for span in spans() if span != whole), key=lambda span: span.start_time_unix_nano)


def facts(span):
    return {each.key: each.value.string_value or each.value.int_value for each in span.attributes}


def test_a_recovered_request_is_one_trace_under_its_caller(tiny):
    exports = []
    params = SamplingParams(n=16, max_tokens=480, ignore_eos=True, seed=0)
    with over_grpc(exports) as endpoint, in_process(tiny, router={"otlp_traces_endpoint": endpoint}) as cluster:
        request = generate_request(list(range(5, 25)), params)
        stream = cluster.client._stubs[0].GenerateStream(request, metadata=[("traceparent", TRACEPARENT)])
        next(message for message in stream if any(choice.position > 1 for choice in message.choices))
        run(sever(cluster, "generation"))
        list(stream)
        whole, stages = spans_of(exports)
    assert {span.trace_id.hex() for span in [whole, *stages]} == {TRACE_ID}
    assert (whole.parent_span_id.hex(), {span.parent_span_id for span in stages}) == (CALLER_ID, {whole.span_id})
    assert [span.name for span in stages] == ["queue", "prefill", "transfer", "decode", "queue", "decode"]
    assert [facts(span).get("baton.worker") for span in stages[1:3]] == ["context-0", "generation-1"]
    counts = [
        facts(whole)[name] for name in ("baton.recoveries", "gen_ai.usage.input_tokens", "gen_ai.usage.output_tokens")
    ]
    assert counts == [1, 20, 16 * 480]


def test_spans_over_http_have_no_text_of_the_request(tiny):
    exports = []
    with over_http(exports) as endpoint, in_process(tiny, router={"otlp_traces_endpoint": endpoint}) as cluster:
        body = {"prompt": "a secret", "guided_decoding": {"choice": ["in confidence"]}}
        reply = cluster.http.post("/v1/completions", json=body, headers={"traceparent": TRACEPARENT}).json()
        whole, _ = spans_of(exports)
    assert (whole.trace_id.hex(), reply["choices"][0]["text"]) == (TRACE_ID, "in confidence")
    assert "secret" not in str(exports) and "confidence" not in str(exports)


@pytest.mark.parametrize(
    ("endpoint", "protocol", "receiver"),
    [
        ("http://collector:4318", None, ("http", "http://collector:4318/v1/traces")),
        ("https://collector:4318/", None, ("http", "https://collector:4318/v1/traces")),
        ("collector:4318", None, ("http", "http://collector:4318/v1/traces")),
        ("http://collector:9000", "http/protobuf", ("http", "http://collector:9000/v1/traces")),
        ("http://collector:4317", None, ("grpc", "http://collector:4317")),
        ("grpcs://collector:4318", None, ("grpc", "https://collector:4318")),
    ],
)
def test_an_endpoint_is_called_in_the_protocol_that_its_port_stands_for(monkeypatch, endpoint, protocol, receiver):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", protocol or "")
    assert receiver_of(endpoint) == receiver


def test_requests_go_on_while_a_receiver_hangs(tiny, monkeypatch):
    monkeypatch.setattr("baton.router.metrics.spans._TIMEOUT_S", 3600)
    with socket.create_server(("127.0.0.1", 0)) as mute:
        endpoint = f"http://127.0.0.1:{mute.getsockname()[1]}/v1/traces"
        with in_process(tiny, context=0, router={"otlp_traces_endpoint": endpoint}) as cluster:
            cluster.client.generate([5], max_tokens=1)
            with mute.accept()[0]:  # the export has begun, and gets no answer
                replies = [cluster.client.generate([5], max_tokens=2, ignore_eos=True) for _ in range(20)]
                assert [reply.usage.completion_tokens for reply in replies] == [2] * 20
                monkeypatch.undo()
