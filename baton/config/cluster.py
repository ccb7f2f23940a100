"""The shape of a cluster, and how its routers behave."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from baton.config.access import AccessConfig
from baton.config.arithmetic import KV_OPTIONS
from baton.config.autoscaling import AutoscalingConfig
from baton.config.engine import EngineConfig
from baton.config.intake import IntakeConfig
from baton.config.options import OptionError, check_options, option

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Role = Literal["context", "generation"]
ROLES: tuple[Role, ...] = ("context", "generation")

Routing = Literal["round_robin", "load_balancing", "kv_cache_aware"]
LogLevel = Literal["debug", "info", "warning", "error"]
CapacityPolicy = Literal["guaranteed_no_evict", "max_utilization"]
_OTLP_ENDPOINT = r"((grpcs?|https?)://)?[^/\s]+/?|https?://\S+/v1/traces"


@dataclass(frozen=True)
class RouterConfig:
    host: str = option("127.0.0.1", "Cluster", "The address that both front doors listen on.")
    port: int = option(8000, "Cluster", "HTTP port; 0 picks a free one.")
    grpc_port: int = option(8001, "Cluster", "gRPC port; 0 picks a free one.")
    routing: Routing = option("kv_cache_aware", "Cluster", "How requests are placed.")
    context_routing: Routing | None = option(None, "Cluster", "For context workers alone.", flag=False)
    generation_routing: Routing | None = option(None, "Cluster", "For generation workers alone.", flag=False)
    max_local_prefill_length: int = option(
        64, "Cluster", "The most uncached tokens of a mostly cached prompt that skip the context worker.", minimum=0
    )
    capacity_scheduler_policy: CapacityPolicy = option(
        "guaranteed_no_evict", "Load and faults", "Whether a request waits until its whole reply will fit."
    )
    max_queued_requests: int = option(1024, "Load and faults", "In one router; more are refused.", minimum=0)
    max_retries: int = option(2, "Load and faults", "Recoveries in a row that bring no new token.", minimum=0)
    worker_timeout: float = option(5.0, "Load and faults", "Seconds until a silent worker counts as lost.", minimum=1)
    restart_timeout: float = option(
        120.0, "Load and faults", "Seconds that requests wait when no generation worker is up.", minimum=0
    )
    drain_timeout: float = option(
        30.0, "Load and faults", "Seconds that requests get to finish on a cluster or worker that leaves.", minimum=0
    )
    enable_log_requests: bool = option(False, "Load and faults", "Log a line for each request, without its text.")
    otlp_traces_endpoint: str | None = option(None, "Load and faults", "Send each request's stages there, as spans.")

    def __post_init__(self) -> None:
        check_options(self)
        for name in ("port", "grpc_port"):
            if not 0 <= getattr(self, name) < 2**16:
                raise OptionError(name, f"must be from 0 to 65535, not {getattr(self, name)}")
        if self.otlp_traces_endpoint and not re.fullmatch(_OTLP_ENDPOINT, self.otlp_traces_endpoint):
            raise OptionError(
                "otlp_traces_endpoint", "must be grpc://HOST:PORT, http://HOST:PORT, or a URL that ends in /v1/traces"
            )
        if self.port == self.grpc_port != 0:
            raise OptionError("port", f"and --grpc-port are both {self.port}")

    def routing_of(self, role: Role) -> Routing:
        return (self.context_routing if role == "context" else self.generation_routing) or self.routing


@dataclass(frozen=True)
class ClusterConfig:
    model: str = option(DEFAULT_MODEL, "Model", "A hub name, or a folder with safetensors.", flag=False)
    name: str = option("baton", "Cluster", "Tells deployments on one Ray cluster apart.")
    context: int = option(1, "Cluster", "Context workers; 0 runs unsplit.", minimum=0)
    generation: int = option(1, "Cluster", "Generation workers.", minimum=1)
    routers: int = option(1, "Cluster", "Routers, each with both front doors.", minimum=1)
    context_urls: tuple[str, ...] = option((), "Cluster", "Each context worker's HOST:PORT.", flag=False)
    generation_urls: tuple[str, ...] = option((), "Cluster", "Each generation worker's HOST:PORT.", flag=False)
    engine: EngineConfig = EngineConfig()
    context_engine: EngineConfig | None = None  # all of the context workers' settings, if they differ
    router: RouterConfig = RouterConfig()
    intake: IntakeConfig = IntakeConfig()
    access: AccessConfig = AccessConfig()
    log_level: LogLevel = option("info", "Cluster", "The least that is logged.")
    revision: str | None = option(None, "Model", "A branch, tag or commit of a model on the hub.")
    autoscaling: AutoscalingConfig = AutoscalingConfig()
    lora_modules: tuple[str, ...] = option((), "Adapters", "NAME=PATH of an adapter in PEFT's format.")
    state_dir: Path | None = option(None, "Cluster", "Where each node keeps updated weights and adapters.")
    counts_were_given: bool = field(default=False, compare=False)  # a flag or a file said so, even if it said 1

    def __post_init__(self) -> None:
        check_options(self)
        self._settle_adapters()
        if not re.fullmatch(r"[\w.-]{1,63}", self.name):
            raise OptionError("name", f"must be up to 63 letters, digits, dots and dashes, not {self.name!r}")
        for role in ROLES:
            urls = self.urls_of(role)
            if urls and len(urls) != self.count_of(role):
                raise OptionError(f"{role}_urls", f"lists {len(urls)} addresses for {self.count_of(role)} workers")
            for url in urls:
                if not re.fullmatch(r"[^/\s]+:\d{1,5}", url, re.ASCII) or int(url.rpartition(":")[2]) >= 2**16:
                    raise OptionError(f"{role}_urls", f"must be HOST:PORT, not {url!r}")
        if self.revision and any("revision" in (self.engine_of(role).backend_args or {}) for role in ROLES):
            raise OptionError("revision", "conflicts with revision in backend_args: set only one")
        if self.autoscaling.is_on and self.engine.backend != "native":
            raise OptionError("max_generation", "needs Baton's own engine, whose load it can measure")
        for name in KV_OPTIONS:
            ours, theirs = (getattr(self.engine_of(role), name) for role in ROLES)
            if ours != theirs:
                raise OptionError(name, f"must be the same for both roles, not {ours} and {theirs}")

    def _settle_adapters(self) -> None:
        if malformed := [each for each in self.lora_modules if not re.fullmatch("[^=]+=.+", each)]:
            raise OptionError("lora_modules", f"must be NAME=PATH, not {malformed[0]!r}")
        if len(self.adapter_paths) < len(self.lora_modules):
            raise OptionError("lora_modules", "has one name twice")
        for name in ("engine", "context_engine") if self.lora_modules else ():
            if engine := getattr(self, name):
                object.__setattr__(self, name, replace(engine, enable_lora=True))

    @property
    def adapter_paths(self) -> dict[str, str]:
        return {name: path for name, _, path in (each.partition("=") for each in self.lora_modules)}

    @property
    def has_counts(self) -> bool:
        """Tell whether the user chose the numbers of workers, by counts, addresses or autoscaling."""
        has_default_counts = all(self.count_of(role) == getattr(ClusterConfig, role) for role in ROLES)
        has_urls = any(self.urls_of(role) for role in ROLES)
        return self.counts_were_given or not has_default_counts or has_urls or self.autoscaling.is_on

    @property
    def roles_are_alike(self) -> bool:
        """Tell whether a worker can switch between the roles."""
        return self.engine_of("context") == self.engine_of("generation")

    def count_of(self, role: Role) -> int:
        return self.context if role == "context" else self.generation

    def urls_of(self, role: Role) -> tuple[str, ...]:
        return self.context_urls if role == "context" else self.generation_urls

    def engine_of(self, role: Role) -> EngineConfig:
        return self.context_engine if role == "context" and self.context_engine else self.engine
