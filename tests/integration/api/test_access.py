"""Every route and call, with no key, a wrong one and the right one; and TLS."""

import ssl
from types import SimpleNamespace

import grpc
import httpx
import pytest
import trustme
from google.protobuf.descriptor_pool import Default
from grpc_health.v1 import health_pb2, health_pb2_grpc

from baton import Client, SamplingParams, UnavailableError
from baton.config import AccessConfig
from baton.deploy.control.service import ControlService, serve_control
from baton.errors import ForbiddenError, StartupError
from baton.requests.builder import Request
from baton.router.access import Gatekeeper
from baton.router.admin import AdminService
from baton.router.http import admin
from baton.router.http.app import make_app
from baton.router.http.routes import DIALECTS
from baton.transport import rpc, wire
from baton.transport.keys import FoundKey
from baton.transport.trust import Certificate, Trust
from baton.v1 import workers_pb2 as pb
from baton.v1.workers_pb2_grpc import WorkerStub
from tests.support.clusters import in_process, run
from tests.support.faults import status_of
from tests.support.streams import channel_to

KEYS = AccessConfig(api_key=("for-users", "for-others"), admin_key="for-admins")
TRUST = Trust.mint(tls=False)
WRONG = ["", "for-user", "for-userss", "FOR-USERS"]


@pytest.fixture(scope="module")
def guarded(tiny):
    with in_process(tiny, access=[KEYS], trust=TRUST, kv_transport="grpc") as cluster:
        yield cluster


def methods(*services):
    found = (Default().FindServiceByName(service) for service in services)
    return [f"/{service.full_name}/{method.name}" for service in found for method in service.methods]


def test_every_http_route_needs_its_key(guarded):
    app = make_app(guarded.router, AdminService(guarded.router), Gatekeeper(KEYS)).app
    routes = [(method, path) for path, verbs in app.openapi()["paths"].items() for method in verbs]
    routes += [("post", path) for path in DIALECTS]
    assert {"/v1/completions", "/v1/chat/completions", "/cluster_info", "/sleep"} < {path for _, path in routes}
    unguarded = set()
    for method, path in routes:

        def status(key, method=method, path=path):
            headers = {"authorization": f"Bearer {key}"} if key else {}
            return guarded.http.request(method, path, headers=headers, content=b"{}").status_code

        if {status(key) for key in WRONG} != {401}:
            unguarded.add(path)
        assert {status(key) == 401 for key in KEYS.api_key} == {path in admin.CALLS}
        assert status(KEYS.admin_key) != 401
    assert {path for path in unguarded if not path.startswith("/assets/")} <= {"/health", "/ready", "/"}


@pytest.mark.parametrize("path", ["/sleep/", "/sleep%0A", "//sleep", "/%73leep"])
def test_another_spelling_of_an_admin_route_is_not_opened_by_the_api_key(guarded, path):
    headers = {"authorization": f"Bearer {KEYS.api_key[0]}"}
    url = guarded.http.base_url.copy_with(raw_path=path.encode())
    assert guarded.http.post(url, headers=headers, follow_redirects=True).status_code in (401, 404)


def test_every_public_call_needs_its_key(guarded):
    for method in methods("baton.v1.Inference", "baton.v1.Admin", "grpc.reflection.v1alpha.ServerReflection"):
        codes = [status_of(rpc.client_channel(guarded.grpc_address, key), method) for key in WRONG]
        assert codes == ["UNAUTHENTICATED"] * len(WRONG), method
        changes = "Admin" in method and "GetCluster" not in method
        for key, refused in [*((each, changes) for each in KEYS.api_key), (KEYS.admin_key, False)]:
            assert (status_of(rpc.client_channel(guarded.grpc_address, key), method) == "UNAUTHENTICATED") == refused
    health = health_pb2_grpc.HealthStub(rpc.client_channel(guarded.grpc_address))
    assert health.Check(health_pb2.HealthCheckRequest()).status == health_pb2.HealthCheckResponse.SERVING


def test_every_call_of_a_worker_needs_the_secret(guarded):
    for worker in guarded.workers():
        for method in methods("baton.v1.Worker", "baton.v1.KvTransfer"):
            for secret in ["", TRUST.secret[:-1], *KEYS.api_key, KEYS.admin_key, TRUST.secret]:
                code = status_of(rpc.open_channel(worker["address"], Trust(secret), aio=False), method)
                assert (code == "UNAUTHENTICATED") == (secret != TRUST.secret), method


@pytest.mark.parametrize("field", ["address", "handoff_id", "opaque"])
def test_kv_is_fetched_only_from_a_source_that_a_member_made(guarded, field):
    request = wire.request_to_wire(Request("id", [5] * 20, SamplingParams(seed=0, max_tokens=3, ignore_eos=True)))
    with channel_to(guarded, "context", TRUST) as context, channel_to(guarded, "generation", TRUST) as generation:
        handoff, _ = context.prefill(request)
        assert any(event.kv_released for event in generation.decode(request, handoff=handoff).events)
        setattr(handoff.kv_source, field, b"x" if field == "opaque" else guarded.grpc_address)
        with pytest.raises(ForbiddenError, match="not made by a member"):
            generation.decode(request, handoff=handoff)


def test_every_call_of_the_controller_needs_the_secret(tmp_path):
    async def start():
        server, address = serve_control(ControlService(None, SimpleNamespace(store=tmp_path)), "127.0.0.1", TRUST)
        await server.start()
        return server, address

    server, address = run(start())
    for method in methods("baton.v1.Admin", "baton.v1.WeightStore"):
        for secret in ["", KEYS.admin_key]:
            assert status_of(rpc.open_channel(address, Trust(secret), aio=False), method) == "UNAUTHENTICATED"
    assert status_of(rpc.open_channel(address, TRUST, aio=False), "/baton.v1.WeightStore/FetchWeights") == "NOT_FOUND"
    run(server.stop(None))


def test_no_stream_is_opened_on_a_worker_with_other_weights(guarded):
    with channel_to(guarded, "generation", TRUST) as channel, pytest.raises(UnavailableError, match="'0', not '7'"):
        channel.worker.open(None, "7", decode=pb.DecodeRequest())


def test_a_web_page_cannot_change_the_cluster(split):
    assert split.http.post("/sleep", headers={"origin": "null"}).status_code == 403


@pytest.mark.parametrize(
    "keys",
    [
        {"api_key": ""},
        {"api_key": "a b"},
        {"admin_key": "é"},
        {"api_key": ("b", "a"), "admin_key": "a"},
        {"api_key": ()},
        {"api_key": "a", "allow_unauthenticated": True},
    ],
)
def test_a_key_that_could_not_work_is_refused_at_start(keys):
    with pytest.raises(StartupError, match="-key"):
        AccessConfig(**keys)


def test_tls_on_both_doors_and_mutual_tls_inside(tiny, tmp_path):
    authority = trustme.CA()
    trust = Trust.mint(tls=True)
    issued = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(ca := tmp_path / "ca.pem")
    certificate = Certificate(issued.cert_chain_pems[0].bytes(), issued.private_key_pem.bytes())
    with in_process(tiny, access=[AccessConfig(), certificate], trust=trust, kv_transport="grpc") as cluster:
        with Client(cluster.grpc_address, tls_ca=ca) as client:
            text = client.generate([5] * 40, max_tokens=4, temperature=0).outputs[0].text
        assert cluster.total("kv_bytes_received")
        port = cluster.grpc_address.rpartition(":")[2]
        with Client(f"localhost:{port}", FoundKey("made", "127.0.0.1"), ca) as client, pytest.raises(UnavailableError):
            client.model_info()  # the certificate has the address that is dialed, but not the name that was asked for
        with Client(cluster.grpc_address, FoundKey("made", "127.0.0.1"), ca) as client:
            assert client.model_info().vocab_size == tiny.architecture.vocab_size
        with httpx.Client(verify=ssl.create_default_context(cafile=ca), trust_env=False) as https:
            url = cluster.http.base_url.copy_with(scheme="https", path="/v1/completions")
            reply = https.post(url, json={"prompt": [5] * 40, "max_tokens": 4, "temperature": 0})
        assert reply.json()["choices"][0]["text"] == text
        with pytest.raises(httpx.TransportError):
            cluster.http.get("/health")
        with pytest.raises(UnavailableError):
            cluster.client.model_info()

        address = cluster.workers()[0]["address"]
        ours = trust.certificate
        theirs = Trust.mint(tls=True).certificate
        for chain, key in [(None, None), (theirs.chain, theirs.key)]:  # with the secret, but not our certificate
            channel = grpc.secure_channel(
                address,
                grpc.ssl_channel_credentials(ours.chain, key, chain),
                [*rpc.CHANNEL_OPTIONS, ("grpc.ssl_target_name_override", "baton-member")],
            )
            with pytest.raises(UnavailableError), rpc.raising_errors():
                metadata = [("authorization", f"Bearer {trust.secret}")]
                WorkerStub(channel).GetStatus(pb.GetStatusRequest(), metadata=metadata)
