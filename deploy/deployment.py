"""What a cluster is built from, and what it reports once it is up."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path

from baton.config import AccessConfig, ClusterConfig, EngineConfig
from baton.errors import StartupError
from baton.models.description import ModelDescription
from baton.router.access import is_loopback
from baton.router.intake.intake import IntakeSetup
from baton.transport.keys import MadeKeys
from baton.transport.members import FORMAT_VERSION, UPGRADE_ADVICE, Member, RouterEndpoint
from baton.transport.trust import Certificate, Trust


@dataclass(frozen=True)
class Deployment:
    """Every process of a cluster is built from this. The launcher prepares it, and a restart changes some of it."""

    config: ClusterConfig
    model: ModelDescription
    draft: ModelDescription | None
    intake: IntakeSetup
    trust: Trust
    certificate: Certificate | None  # of the front doors
    scratch_folder: str  # on every node, for files that can be made again
    state_folder: str  # on every node, for updated weights and adapters; `~` is that node's home
    made_keys: MadeKeys = MadeKeys()
    environment: dict[str, str] = field(default_factory=dict, repr=False)  # the launcher's, for every process
    controller_address: str = ""
    controller_node: str = ""
    is_on_one_machine: bool = False  # with its launcher, so it ends when that machine does
    restart_number: int = 0  # of the restart that brought these settings
    format_version: int = FORMAT_VERSION

    def enter(self) -> None:
        """Make this process one of the cluster's. Call it before importing anything that reads the environment."""
        if vars(self).get("format_version") != FORMAT_VERSION:  # the class's default would hide that it has none
            raise StartupError(UPGRADE_ADVICE)
        os.environ.update(self.environment)

    @property
    def access(self) -> AccessConfig:
        """Return the operator's settings, with the keys that Baton made."""
        given = self.config.access
        made = self.made_keys
        api_keys = (made.api_key,) if made.api_key else given.api_key
        is_open_to_the_network = given.allow_unauthenticated and not is_loopback(self.config.router.host)
        hosts = given.allowed_hosts or (("*",) if is_open_to_the_network else ())
        return replace(given, api_key=api_keys, admin_key=made.admin_key or given.admin_key, allowed_hosts=hosts)

    def forget_keys(self, grpc_port: int) -> None:
        """Remove a router's key files. At a port that the operator chose, the API key waits for the next start."""
        router = self.config.router
        self.made_keys.forget(router.host, grpc_port, keeps_api_key=router.grpc_port != 0)

    @property
    def state(self) -> Path:
        return Path(self.state_folder).expanduser()

    @property
    def store(self) -> Path:
        """Return the folder in which the controller keeps weights and adapters."""
        return self.state / "weights"


@dataclass(frozen=True)
class WorkerSummary:
    member: Member
    engine: EngineConfig
    processor: str
    num_blocks: int | None
    stage_processors: tuple[str, ...] = ()  # of its earlier stages
    has_exact_degree: bool = True  # its tensor ranks compute the bits of one rank


@dataclass(frozen=True)
class Summary:
    routers: tuple[RouterEndpoint, ...]
    workers: list[WorkerSummary]
    max_model_len: int
