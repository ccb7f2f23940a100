"""The shape of a cluster, and how its routers behave."""

from dataclasses import dataclass
from typing import Literal

from baton.config.engine import EngineConfig
from baton.config.intake import IntakeConfig
from baton.config.options import OptionError, check_options, option
from baton.members import Role as Role

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Routing = Literal["round_robin", "load_balancing", "kv_cache_aware"]


@dataclass(frozen=True)
class RouterConfig:
    host: str = option("127.0.0.1", "Cluster", "The address that both front doors listen on.")
    port: int = option(8000, "Cluster", "HTTP port; 0 picks a free one.")
    grpc_port: int = option(8001, "Cluster", "gRPC port; 0 picks a free one.")
    routing: Routing = option("kv_cache_aware", "Cluster", "How requests are placed.")
    max_local_prefill_length: int = option(
        64, "Cluster", "The most uncached tokens of a mostly cached prompt that skip the context worker.", minimum=0
    )

    def __post_init__(self) -> None:
        check_options(self)
        for name in ("port", "grpc_port"):
            if not 0 <= getattr(self, name) < 2**16:
                raise OptionError(name, f"must be from 0 to 65535, not {getattr(self, name)}")
        if self.port == self.grpc_port != 0:
            raise OptionError("port", f"and --grpc-port are both {self.port}")


@dataclass(frozen=True)
class ClusterConfig:
    model: str = option(DEFAULT_MODEL, "Model", "A hub name, or a folder with safetensors.", flag=False)
    context: int = option(1, "Cluster", "Context workers; 0 runs unsplit.", minimum=0)
    generation: int = option(1, "Cluster", "Generation workers.", minimum=1)
    engine: EngineConfig = EngineConfig()
    router: RouterConfig = RouterConfig()
    intake: IntakeConfig = IntakeConfig()

    def __post_init__(self) -> None:
        check_options(self)
