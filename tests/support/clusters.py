"""Clusters to test against: real services on real sockets, in this process or under `baton serve`."""

import asyncio
import importlib.util
import os
import re
import signal
import subprocess
import sys
import threading
import time
from contextlib import AsyncExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import httpx
import psutil
import uvloop

from baton import Client
from baton.concurrency import until
from baton.config import AccessConfig, EngineConfig, IntakeConfig, RouterConfig
from baton.deploy.hosts.worker import serve_worker
from baton.models.heads import with_taps
from baton.router.grpc.inference import InferenceService
from baton.router.intake.intake import Intake, IntakeSetup
from baton.router.service import Router
from baton.transport import rpc
from baton.transport.keys import find_key
from baton.transport.members import Member, View
from baton.transport.trust import Trust
from baton.worker.channel import BackendHolder
from baton.worker.loaders import loader_of

ROOT = Path(__file__).parents[2]
BATON = [sys.executable, "-P", "-m", "baton"]
HAS_HTTP = importlib.util.find_spec("fastapi") is not None  # the GPU tests also run on hosts without it
ADMIN_KEY = "for-admins"  # of a cluster in this process
DEFAULT_ENGINE = {"device": "cpu", "kv_blocks": 512, "threads": 1, "speculation": "none"}
DEFAULT_ROUTER = {
    "port": 0,
    "grpc_port": 0,
    "max_local_prefill_length": 0,  # every prompt is handed off
    "capacity_scheduler_policy": "max_utilization",  # a small pool preempts
    "restart_timeout": 1,  # nothing restarts a worker in this process
    "worker_timeout": 60,
}


def wait_for(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)
    return value


def has_ended(process):
    """A zombie has ended too, and it may be reaped at any moment."""
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Cluster:
    router = None  # if it is in this process

    def __init__(self, http_address, grpc_address):
        self.grpc_address = grpc_address
        self.client = Client(grpc_address)
        self.http = http_address and httpx.Client(base_url=f"http://{http_address}", trust_env=False, timeout=300)

    @property
    def admin_key(self):
        if self.router:
            return ADMIN_KEY
        found = find_key("admin-key", self.grpc_address)
        return found and found.key

    @property
    def as_admin(self):
        return {"authorization": f"Bearer {self.admin_key}"}

    def change(self, path, **options):
        return self.http.post(path, headers=self.as_admin, **options)

    def info(self):
        return run(self.router.describe()) if self.router else self.http.get("/cluster_info").json()

    def workers(self, role=None):
        return [each for each in self.info()["workers"] if role in (None, each["role"])]

    def total(self, name, role=None):
        return sum(worker.get(name) or 0 for worker in self.workers(role))

    @contextmanager
    def counting(self, role=None):
        """Yields a dict that is filled with how much each figure grew."""
        before = self.workers(role)
        growth = {}
        yield growth
        for old, new in zip(before, self.workers(role), strict=True):
            for name, value in new.items():
                if isinstance(value, int):
                    growth[name] = growth.get(name, 0) + value - old[name]

    def complete(self, prompt, **fields):
        response = self.http.post("/v1/completions", json={"prompt": prompt, **fields})
        assert response.status_code == 200, response.text
        return response.json()

    def assert_idle(self):
        wait_for(lambda: not any(self.total(name) for name in ("blocks_in_use", "running", "waiting")))

    def close(self):
        self.client.close()
        if self.http:
            self.http.close()


def _load(role, model, config, draft):
    loader = loader_of(config)
    return loader.load_backend(role, model, loader.size_pool(config, model, draft, 1), draft, None, lambda *_: None)


@contextmanager
def in_process(
    model,
    context=1,
    generation=1,
    router=None,
    draft=None,
    on_context=None,
    intake=None,
    access=(AccessConfig(admin_key=ADMIN_KEY),),
    trust=Trust(),
    load=_load,
    **engine,
):
    """`on_context` holds engine settings, or a `model`, for the context workers alone. `access` goes to `serving`."""
    defaults = DEFAULT_ENGINE if engine.get("backend", "native") == "native" else {}
    if engine.get("speculation", "none") != "none":  # what is drafted does not depend on the clock
        defaults = defaults | {"adaptive_drafts": False, "max_draft_len": 7}
    config = EngineConfig(**defaults | engine)
    model = with_taps(model, draft)
    on_context = dict(on_context or {})
    context_model = on_context.pop("model", model)
    setup = IntakeSetup.read(IntakeConfig(**intake or {}), model, config)
    backends = [
        ("context", load("context", context_model, replace(config, **on_context), None)) for _ in range(context)
    ]
    backends += [("generation", load("generation", model, config, draft)) for _ in range(generation)]
    router_config = RouterConfig(**DEFAULT_ROUTER | (router or {}))
    stack = AsyncExitStack()
    servers = []
    holders = []

    async def start():
        members = []
        for index, (role, backend) in enumerate(backends):
            holders.append(holder := BackendHolder())
            holder.install(backend)
            stack.push_async_callback(holder.remove)
            server, address = await serve_worker(holder, trust)
            stack.push_async_callback(lambda index=index: servers[index].stop(None))  # a test may replace it
            servers.append(server)
            members.append(Member(f"{role}-{index}", role, os.getpid(), address, config.max_batch_size))
        front = Intake(setup, model, backend.info.max_model_len)
        routing = Router(front, View(tuple(members)), router_config, config.block_size, trust)
        assert await until(lambda: routing.report().is_clear, 60)
        if HAS_HTTP:
            from baton.router.server import serving

            ports = await stack.enter_async_context(serving(routing, router_config, *access))
            return routing, f"127.0.0.1:{ports.http}", f"127.0.0.1:{ports.grpc}"
        stack.push_async_callback(routing.close)
        server, address = rpc.bind_server("127.0.0.1", 0)
        InferenceService(routing).add_to(server)
        await server.start()
        stack.push_async_callback(server.stop, None)
        return routing, None, address

    routing, *addresses = run(start())
    cluster = Cluster(*addresses)
    cluster.router = routing
    cluster.servers = servers
    cluster.holders = holders
    cluster.backends = [backend for _, backend in backends]
    backends.clear()
    try:
        yield cluster
        cluster.assert_idle()
    finally:
        cluster.close()
        run(stack.aclose())


_loop = uvloop.new_event_loop()  # grpc.aio wants one loop for the whole process
threading.Thread(target=_loop.run_forever, daemon=True).start()


def run(coroutine):
    return asyncio.run_coroutine_threadsafe(coroutine, _loop).result()


@contextmanager
def served(*arguments, command=BATON, **options):
    """`baton serve`, with Ray. The cluster has the `process` and what it has `printed`."""
    words = [*command, "serve", *map(str, arguments), "--port", "0", "--grpc-port", "0"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            printed = ""
            while "curl" not in printed:
                line = process.stdout.readline()
                assert line, f"baton serve ended with {process.wait()} after {printed!r}"
                printed += line
            cluster = Cluster(re.search(r"HTTP +http://(\S+)", printed)[1], re.search(r"gRPC +(\S+)", printed)[1])
            cluster.process = process
            cluster.printed = printed
            yield cluster
            cluster.close()
        finally:
            process.send_signal(signal.SIGINT)
