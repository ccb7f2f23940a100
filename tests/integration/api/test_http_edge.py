"""What reaches the HTTP door before a request is read: origins, encodings, and clients that are slow or silent."""

import gzip
import socket
from contextlib import ExitStack, suppress

import pytest

from baton import InvalidRequestError, StartupError
from baton.config import AccessConfig
from baton.router.intake import bodies, intake
from tests.support.clusters import ADMIN_KEY, in_process, wait_for

URL = "/v1/completions"
BODY = b'{"prompt": "the", "max_tokens": 1}'
FRIEND = "https://app.example"
MIB = 2**20


@pytest.fixture(scope="module")
def cluster(tiny):
    access = AccessConfig(
        admin_key=ADMIN_KEY, allowed_origins=("HTTPS://App.Example:443/",), allowed_hosts=("Proxy.Example",)
    )
    with in_process(tiny, access=[access], router={"enable_log_requests": True}) as running:
        yield running


def connect(cluster, data=b""):
    link = socket.create_connection((cluster.http.base_url.host, cluster.http.base_url.port), timeout=60)
    with suppress(ConnectionError):
        link.sendall(data)
    return link


def start_of(path, length):
    headers = f"host: localhost\r\nauthorization: Bearer {ADMIN_KEY}"
    return f"POST {path} HTTP/1.1\r\n{headers}\r\ncontent-length: {length}\r\n\r\n".encode()


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 200),
        ({"origin": "https://evil.example"}, 403),
        ({"origin": "null"}, 403),
        ({"origin": "http://localhost.evil.example"}, 403),
        ({"origin": "http://[broken"}, 403),
        ({"origin": "http://localhost:3000"}, 200),
        ({"origin": "http://[::1]:3000"}, 200),
        ({"origin": FRIEND}, 200),
        ({"origin": "https://proxy.example", "host": "proxy.example"}, 200),
        ({"origin": "https://proxy.example", "sec-fetch-site": "same-origin"}, 200),
        ({"origin": "http://proxy.example", "x-baton-page": "1"}, 200),
    ],
)
def test_a_foreign_page_cannot_drive_inference(cluster, headers, status):
    response = cluster.http.post(URL, content=BODY, headers={"content-type": "text/plain"} | headers)
    assert (response.status_code, "--allowed-origins" in response.text) == (status, status == 403)


@pytest.mark.parametrize(
    ("host", "status"),
    [
        ("example.test", 403),
        ("example.test:8000", 403),
        ("localhost.example.test", 403),
        ("127.0.0.1.example.test", 403),
        ("evil.proxy.example", 403),
        ("LOCALHOST:8000", 200),
        ("app.localhost", 200),
        ("[::1]:8000", 200),
        ("172.17.0.2", 200),
        ("proxy.example.:443", 200),
    ],
)
def test_a_page_that_rebinds_its_name_to_a_server_without_a_key_is_refused(cluster, host, status):
    headers = {"host": host, "origin": f"http://{host}", "sec-fetch-site": "same-origin"}
    replies = [cluster.http.post(URL, content=BODY, headers=headers)]
    replies += [cluster.http.get(path, headers={"host": host}) for path in ("/", "/metrics", "/v1/models")]
    assert {(each.status_code, "--allowed-hosts" in each.text) for each in replies} == {(status, status == 403)}


def test_only_an_allowed_origin_passes_a_preflight_and_may_read_replies(cluster):
    asking = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
    response = cluster.http.options(URL, headers=asking | {"origin": FRIEND})
    assert (response.status_code, response.headers["access-control-allow-origin"]) == (200, FRIEND)
    refusal = cluster.http.options(URL, headers=asking | {"origin": "https://evil.example"})
    assert (refusal.status_code, "--allowed-origins" in refusal.text) == (403, True)
    assert cluster.http.post(URL, json={}, headers={"origin": FRIEND}).headers["access-control-allow-origin"] == FRIEND
    assert cluster.http.post("/sleep", headers={"origin": FRIEND}).status_code == 403


@pytest.mark.parametrize("headers", [{}, {"origin": FRIEND}, {"origin": "https://evil.example"}])
def test_a_cache_is_told_that_a_reply_depends_on_the_origin(cluster, headers):
    replies = cluster.http.get("/v1/models", headers=headers), cluster.http.post(URL, content=BODY, headers=headers)
    assert [reply.headers.get("vary") for reply in replies] == ["Origin", "Origin"]


def test_origins_are_read_as_people_write_them():
    written = '["https://a.example", "http://[::1]"]', "http://b.example:80, http://c.example:8080", "http://[::2]"
    origins = "https://a.example", "http://[::1]", "http://b.example", "http://c.example:8080", "http://[::2]"
    assert AccessConfig(allowed_origins=written).origins == origins
    with pytest.raises(StartupError, match="SCHEME://HOST"):
        AccessConfig(allowed_origins=("app.example",))


@pytest.mark.parametrize("path", [URL, "/tokenize", "/scale"])
def test_a_compressed_body_is_refused_by_its_encoding(cluster, path):
    headers = cluster.as_admin | {"content-encoding": "gzip"}
    response = cluster.http.post(path, content=gzip.compress(BODY), headers=headers)
    assert (response.status_code, "'gzip'" in response.text) == (415, True)


@pytest.mark.parametrize("path", [URL, "/sleep"])
def test_bodies_count_as_they_arrive(cluster, monkeypatch, path):
    monkeypatch.setattr(intake, "MAX_UNREAD_BYTES", 3 * MIB)
    unread = cluster.router.intake.unread
    with ExitStack() as links:
        links.enter_context(connect(cluster, start_of(path, 9 * MIB) + b" " * 2 * MIB))
        wait_for(lambda: unread.total == 2 * MIB)
        second = links.enter_context(connect(cluster, start_of(path, 9 * MIB) + b" " * 2 * MIB))
        assert second.recv(12) == b"HTTP/1.1 429"
        assert cluster.http.post(URL, content=BODY).status_code == 200
    wait_for(lambda: not unread.total)


@pytest.mark.parametrize(
    ("sent", "answer"),
    [
        (b"", b""),
        (b"POST /v1/completions HTTP/1.1\r\nho", b""),
        (b"GET / HTTP/1.1\r\na: " + b"a" * 2 * MIB, b""),
        (start_of(URL, 99) + b"{", b"HTTP/1.1 408"),
        (start_of(URL, len(BODY)) + BODY + b"POST /", b"HTTP/1.1 200"),
    ],
    ids=["nothing", "half a header", "an endless header", "half a body", "half a second request"],
)
def test_a_client_that_stops_sending_is_cut_off(cluster, monkeypatch, sent, answer):
    monkeypatch.setattr(bodies, "PATIENCE_S", 600 if len(sent) > MIB else 0.3)
    received = b""
    with connect(cluster, sent) as link, suppress(ConnectionResetError):
        while part := link.recv(4096):
            received += part
    assert received[:12] == answer


def test_a_requests_line_and_a_refusals_have_the_x_request_id_and_refusals_are_counted(cluster, caplog):
    def refusals():
        lines = cluster.http.get("/metrics").text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith("baton:request_refusals_total"))

    caplog.set_level("INFO", "baton")
    before = refusals()
    minted = cluster.http.post(URL, content=BODY).headers["x-request-id"]
    cluster.http.post(URL, json={"prompt": "secret", "top_k": "secret"}, headers={"x-request-id": "mine"})
    with pytest.raises(InvalidRequestError):
        cluster.client.generate([9999])
    served, refused, over_grpc = caplog.messages
    assert f"x-request-id {minted!r}" in served
    assert "; queue 0." in served and "; first token " in served and "workers context-0, generation-1" in served
    assert refused == "x-request-id 'mine': refused with 400, FieldError in 'top_k'"
    assert ("refused with 400" in over_grpc, refusals() - before) == (True, 2)
