"""Fetching, against a server of the test's own on loopback. It is allowed as 127.0.0.1, and not as localhost."""

import gzip
import os
import ssl
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import trustme

from baton import InvalidRequestError
from baton.config import IntakeConfig
from baton.errors import StartupError
from baton.router.images import fetching, reader
from tests.support.image_chats import chat_of, file_of, intake_for, request_of, said, tiles_of
from tests.support.vision import draw_picture

FILE = file_of(draw_picture(0, 32, 32))


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append((self.path, self.headers))
        verb, _, rest = self.path[1:].partition("/")
        match verb:
            case "to":
                self.answer(302, Location=rest, Set_Cookie="visit=1")
            case "loop":
                self.answer(307, Location=self.path)
            case "gzip":
                self.answer(200, gzip.compress(FILE + bytes(int(rest))), Content_Encoding="gzip")
            case "long":
                self.answer(200, FILE + bytes(int(rest)))
            case "claims":
                self.answer(200, FILE, Content_Length=rest)
            case "stall":
                self.answer(200, FILE[:10])
                self.rfile.read(1)  # until the client leaves
            case "missing":
                self.answer(404, FILE)
            case _:
                self.answer(200, FILE, Content_Type="text/plain")

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def serving(certificate=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        if certificate:
            context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            certificate.configure_cert(context)
            running.socket = context.wrap_socket(running.socket, server_side=True)
        running.seen = []
        running.url = f"{'https' if certificate else 'http'}://127.0.0.1:{running.server_port}"
        threading.Thread(target=running.serve_forever, args=[0.01], daemon=True).start()
        yield running
        running.shutdown()


@pytest.fixture
def server():
    with serving() as running:
        yield running


def fetched(intake, url):
    return request_of(intake, chat_of(said("user", [url])))


def assert_refused(intake, url, problem):
    with pytest.raises(InvalidRequestError, match=rf"^messages\[0\].content\[0\] .*{problem}"):
        fetched(intake, url)


def test_a_fetched_image_is_the_same_as_a_sent_one(intake, server):
    expected = request_of(intake, chat_of(said("user", FILE))).image_spans
    for path in "/a.png?signature=a%2Fb%7E", "/to//a.png", f"/to/{server.url}/a.png", "/gzip/0", "/é b.png":
        assert fetched(intake, server.url + path).image_spans == expected, path
    assert server.seen[0][0] == "/a.png?signature=a%2Fb%7E"
    assert not any("Cookie" in headers for _, headers in server.seen)
    assert intake.unread.total == 0


_FETCHER = """
import asyncio, sys
from baton.images.messages import ImageError
from baton.router.images.fetching import fetch
for url in sys.argv[1:]:
    try:
        print(asyncio.run(fetch(url, ["127.0.0.1"], lambda _: None)).hex())
    except ImageError as error:
        print(error)
"""


def test_https_needs_a_trusted_certificate_for_the_very_host(intake, server, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "authority.pem")
    refusal = "could not be fetched from 127.0.0.1: ClientConnectorCertificateError"
    with serving(authority.issue_cert("127.0.0.1")) as right, serving(authority.issue_cert("images.example")) as wrong:
        assert_refused(intake, f"{right.url}/a.png", refusal)
        assert not right.seen
        urls = f"{right.url}/a.png", f"{server.url}/to/{right.url}/a.png", f"{wrong.url}/a.png"
        trusting = os.environ | {"SSL_CERT_FILE": str(tmp_path / "authority.pem")}  # a process reads it only once
        printed = subprocess.check_output([sys.executable, "-c", _FETCHER, *urls], env=trusting, text=True)
    assert printed.splitlines() == [FILE.hex(), FILE.hex(), refusal]
    assert not wrong.seen


def test_only_allowed_hosts_are_reached_also_after_a_redirect(intake, server, tmp_path):
    (local := tmp_path / "a.png").write_bytes(FILE)
    other = f"localhost:{server.server_port}"
    assert_refused(intake, f"http://{other}/a.png", "'localhost', which is not in --allowed-media-domains")
    assert_refused(intake, f"http://{other}#@127.0.0.1/", "not in --allowed-media-domains")
    assert_refused(intake, f"http://127.0.0.1@{other}/", "a user's name or password")
    assert_refused(intake, "http://127.0.0.1:port/", "malformed")
    for url in local.as_uri(), str(local):
        assert_refused(intake, url, "reads no files")
    assert not server.seen
    for target, problem in (
        (f"http://{other}/a.png", "is redirected to a URL on 'localhost'"),
        (f"//{other}/a.png", "is redirected to a URL on 'localhost'"),
        (local.as_uri(), "neither HTTP nor HTTPS"),
    ):
        assert_refused(intake, f"{server.url}/to/{target}", problem)
    assert all(path.startswith("/to/") for path, _ in server.seen)


def test_no_host_is_allowed_by_default(qwen, server):
    with intake_for(qwen) as closed:
        assert_refused(closed, f"{server.url}/a.png", "no --allowed-media-domains")
    assert not server.seen


def test_the_environment_gives_no_proxy_and_no_password(intake, server, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login someone password something")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    for name in "no_proxy", "NO_PROXY":
        monkeypatch.delenv(name, raising=False)
    for name in "http_proxy", "HTTP_PROXY":
        monkeypatch.setenv(name, server.url)
    fetched(intake, f"{server.url}/a.png")
    ((path, headers),) = server.seen
    assert path == "/a.png"  # a proxy would be sent the whole URL
    assert "Authorization" not in headers


def test_redirects_bytes_and_time_are_limited(intake, server, monkeypatch):
    assert_refused(intake, f"{server.url}/loop", "redirected more than 5 times")
    assert len(server.seen) == 6
    assert_refused(intake, f"{server.url}/missing", "status 404")
    assert_refused(intake, f"{server.url}/claims/{len(FILE) + 1}", "could not be fetched")
    monkeypatch.setattr(fetching, "MAX_IMAGE_BYTES", len(FILE) + 100_000)
    for verb in "long", "gzip":
        fetched(intake, f"{server.url}/{verb}/100000")
        assert_refused(intake, f"{server.url}/{verb}/100001", "is larger than")
    assert_refused(intake, f"{server.url}/claims/{10**12}", "is larger than")
    monkeypatch.setattr(fetching, "TIMEOUT_S", 0.2)
    assert_refused(intake, f"{server.url}/stall", "within 0.2 s")
    monkeypatch.setattr(reader, "MAX_FETCHING_S", -1)
    assert_refused(intake, f"{server.url}/a.png", "newer images took over")
    assert intake.unread.total == 0


def test_pixels_that_the_cache_has_lost_are_not_fetched_again(intake, server, qwen, monkeypatch):
    monkeypatch.setattr(intake.images.store.cuts, "capacity", 0)
    request = fetched(intake, f"{server.url}/a.png")
    request_of(intake, chat_of(said("user", draw_picture(1))), cache_salt="pushes the other out")
    before = intake.images.store.num_tasks
    (tile,) = tiles_of(request, qwen.architecture.tower)
    assert tile.tobytes() == draw_picture(0, 32, 32).tobytes()
    assert (intake.images.store.num_tasks, len(server.seen)) == (before + 1, 1)


def test_a_domain_is_a_whole_host_name():
    assert IntakeConfig(allowed_media_domains=["Images.Example", "[::1]"]).allowed_media_domains == (
        "images.example",
        "::1",
    )
    for wrong in "*", "*.example", "https://images.example", "images.example:80", "a.example,b.example", ".example":
        with pytest.raises(StartupError, match="takes whole host names"):
            IntakeConfig(allowed_media_domains=wrong)
