"""How a cluster is protected when its operator has not said: which keys Baton makes, and when members use TLS."""

import secrets

from baton.config import ROLES, ClusterConfig
from baton.errors import StartupError
from baton.router.access import is_loopback
from baton.transport.keys import MadeKeys, key_file, read_key


def make_keys(config: ClusterConfig) -> MadeKeys:
    """An API key is used again by the next cluster at that address, so that its clients keep working."""
    access = config.access
    router = config.router
    admin_key = None if access.admin_key else secrets.token_hex()
    if access.api_key or access.allow_unauthenticated or is_loopback(router.host):
        return MadeKeys(admin_key)
    return MadeKeys(admin_key, read_key(key_file("api-key", router.host, router.grpc_port)) or secrets.token_hex())


def uses_tls(config: ClusterConfig, has_private_ray: bool) -> bool:
    """The members on a private Ray listen only on loopback, so their traffic never reaches a network."""
    return not has_private_ray if config.access.cluster_tls is None else config.access.cluster_tls


def check_tls_covers(config: ClusterConfig) -> None:
    """Refuse a way to move KV that would bypass the cluster's TLS."""
    for engine in map(config.engine_of, ROLES):
        if engine.backend == "tensorrt_llm":
            uncovered = "TensorRT-LLM's transfer of KV"
        elif engine.kv_transport == "nixl":
            uncovered = "--kv-transport nixl"
        else:
            continue
        raise StartupError(
            f"the cluster's TLS cannot cover {uncovered}, which sends KV in the clear and to any caller: "
            "on a network that you trust, start with --no-cluster-tls"
        )
