"""The table of who may do what in docs/deploy.md, cell by cell, at both doors of a real router."""

import re
from contextlib import AsyncExitStack, contextmanager
from dataclasses import replace
from unittest.mock import AsyncMock, patch

import httpx
import pytest

from baton.config import AccessConfig, ClusterConfig, RouterConfig
from baton.deploy.deployment import Deployment
from baton.deploy.securing import make_keys
from baton.router.admin import AdminService
from baton.router.server import serving
from baton.transport import rpc
from baton.v1.admin_pb2 import ChangeResponse
from tests.support.clusters import ROOT, run
from tests.support.faults import status_of

HOSTS = {"Loopback": "127.0.0.1", "Beyond": "0.0.0.0"}
OPTIONS = {"--api-key": {"api_key": ("given-to-users",)}, "--admin-key": {"admin_key": "given-to-admins"}}
OPTIONS["--allow-unauthenticated"] = {"allow_unauthenticated": True}
CALLS = {
    "health": ("GET", "/health", "/grpc.health.v1.Health/Check"),
    "requests": ("GET", "/v1/models", "/baton.v1.Inference/GetModelInfo"),
    "changes": ("POST", "/reset_prefix_cache", "/baton.v1.Admin/ResetPrefixCache"),
}
MAY = {"Health": {"health"}, "Requests": {"health", "requests"}, "Everything": set(CALLS)}
CALLERS = "no key", "API key", "admin key"


def table():
    lines = (ROOT / "docs/deploy.md").read_text().splitlines()
    rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in lines if line.startswith("| ")]
    return [row for row in rows if row[0] in HOSTS]


@contextmanager
def doors(router, access):
    """They listen on loopback whatever the row says, since a door knows only its keys."""
    stack = AsyncExitStack()
    controller = AsyncMock(return_value=ChangeResponse())
    with patch.object(AdminService, "forward", controller), patch.object(router, "close", AsyncMock()):
        try:
            yield run(stack.enter_async_context(serving(router, RouterConfig(port=0, grpc_port=0), access)))
        finally:
            run(stack.aclose())


def allowed(ports, key):
    """Return the calls that go through over HTTP, and those over gRPC."""
    headers = {"authorization": f"Bearer {key}"} if key else {}
    with httpx.Client(base_url=f"http://127.0.0.1:{ports.http}", headers=headers, trust_env=False) as http:
        statuses = {name: http.request(verb, path).status_code for name, (verb, path, _) in CALLS.items()}
    address = f"127.0.0.1:{ports.grpc}"
    codes = {name: status_of(rpc.client_channel(address, key or ""), method) for name, (_, _, method) in CALLS.items()}
    assert {*statuses.values(), *codes.values()} <= {200, 401, "OK", "UNAUTHENTICATED"}
    return {name for name in CALLS if statuses[name] == 200}, {name for name in CALLS if codes[name] == "OK"}


def test_the_table_has_each_place_with_and_without_each_key():
    found = {(place, frozenset(re.findall("--[a-z-]+", options))) for place, options, *_ in table()}
    keys = [(), ("--api-key",), ("--admin-key",), ("--api-key", "--admin-key")]
    assert found >= {(place, frozenset(given)) for place in HOSTS for given in keys}


@pytest.mark.parametrize("row", table(), ids=lambda row: f"{row[0]}, {row[1]}")
def test_each_caller_may_do_what_the_table_says(split, monkeypatch, tmp_path, row):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    place, options, made, *cells = row
    given = AccessConfig()
    for flag in re.findall("--[a-z-]+", options):
        given = replace(given, **OPTIONS[flag])
    config = ClusterConfig(router=RouterConfig(host=HOSTS[place]), access=given)
    keys = make_keys(config)
    assert (bool(keys.api_key), bool(keys.admin_key)) == ("API" in made, "admin" in made.lower())
    access = Deployment(config, *[None] * 7, made_keys=keys).access
    api_key = access.api_key[0] if access.api_key else "any-key"
    with doors(split.router, access) as ports:
        for caller, key, cell in zip(CALLERS, (None, api_key, access.admin_key), cells, strict=True):
            assert allowed(ports, key) == (MAY[cell], MAY[cell]), caller
        assert allowed(ports, "a-wrong-key") == allowed(ports, None)
