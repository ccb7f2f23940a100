"""Which key opens which call. Both front doors ask here."""

import ipaddress
from enum import Enum, auto
from functools import lru_cache

from baton.config import AccessConfig
from baton.config.access import host_name
from baton.errors import AuthenticationError, ForbiddenError
from baton.transport import rpc


class Level(Enum):
    """The key that a call needs."""

    OPEN = auto()  # it needs none
    USER = auto()  # it needs an API key, if the cluster has any
    ADMIN = auto()  # it changes the cluster, and always needs the admin key


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class Gatekeeper:
    """Owns a router's keys, and its allowed hosts and origins. An `authorization` is the value of that header."""

    def __init__(self, config: AccessConfig) -> None:
        self._api_keys = config.api_key or ()
        self._admin_key = config.admin_key
        self.allowed_origins = config.origins
        self._allowed_hosts = config.hosts
        self._checks_host = not self._api_keys and "*" not in config.hosts

    def check(self, level: Level, authorization: str) -> None:
        if level is Level.OPEN or rpc.shows_key(authorization, self._admin_key):
            return
        if level is Level.ADMIN:
            raise AuthenticationError(
                "this call needs the admin key, as `Authorization: Bearer KEY`: "
                "that is --admin-key, or else the key in the file that Baton named when it started"
            )
        if self._api_keys and not self.knows(authorization):
            raise AuthenticationError("this call needs the API key, as `Authorization: Bearer KEY`")

    def check_host(self, header: str, authorization: str) -> None:
        """Refuse a name that a web page could have pointed at this server. Such a page would have no key to show."""
        if not self._checks_host:
            return
        if not (_is_allowed_host(header, self._allowed_hosts) or self.knows(authorization)):
            name = host_name(header)
            raise ForbiddenError(f"the host {name!a:.200} is not allowed: name it in --allowed-hosts, or set --api-key")

    def knows(self, authorization: str) -> bool:
        """Return whether the caller shows any of the cluster's keys."""
        return any(rpc.shows_key(authorization, key) for key in (*self._api_keys, self._admin_key))

    def allows_origin(self, origin: str, authorization: str) -> bool:
        """Return whether a web page may call the API. A page that shows a key may, since someone gave it that key."""
        return self.knows(authorization) or "*" in self.allowed_origins or origin in self.allowed_origins

    def check_grpc(self, method: str, authorization: str) -> None:
        service, _, name = method.lstrip("/").partition("/")
        if service == "grpc.health.v1.Health":
            level = Level.OPEN
        elif service == "baton.v1.Admin" and name != "GetCluster":
            level = Level.ADMIN
        else:
            level = Level.USER
        self.check(level, authorization)


@lru_cache(maxsize=8)  # parsing an address is slow, and a router is called under only a few names
def _is_allowed_host(header: str, allowed_hosts: tuple[str, ...]) -> bool:
    """An IP address and a name under `localhost` are always allowed, because no site's DNS answers for them."""
    name = host_name(header)
    if name in allowed_hosts or name == "localhost" or name.endswith(".localhost"):
        return True
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
