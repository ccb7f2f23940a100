"""Which key opens which call. Both front doors ask here."""

import ipaddress
from enum import Enum, auto

from baton.config import AccessConfig
from baton.config.access import host_name
from baton.errors import AuthenticationError, ForbiddenError
from baton.transport import rpc


class Level(Enum):
    OPEN = auto()
    USER = auto()
    ADMIN = auto()  # changes the cluster


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class Gatekeeper:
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
        if not self._checks_host or self.knows(authorization):
            return
        name = host_name(header)
        if not (_cannot_be_rebound(name) or name in self._allowed_hosts):
            raise ForbiddenError(f"the host {name!a:.200} is not allowed: name it in --allowed-hosts, or set --api-key")

    def knows(self, authorization: str) -> bool:
        return any(rpc.shows_key(authorization, key) for key in (*self._api_keys, self._admin_key))

    def allows(self, origin: str, authorization: str) -> bool:
        """Whether a web page of this origin is welcome. One that has a key was given it."""
        return self.knows(authorization) or "*" in self.allowed_origins or origin in self.allowed_origins

    def check_grpc(self, method: str, authorization: str) -> None:
        service, _, name = method.lstrip("/").partition("/")
        changes = service == "baton.v1.Admin" and name != "GetCluster"
        level = Level.OPEN if service == "grpc.health.v1.Health" else Level.ADMIN if changes else Level.USER
        self.check(level, authorization)


def _cannot_be_rebound(name: str) -> bool:
    """No site's DNS answers for an IP address, or for a name under `localhost`."""
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return name == "localhost" or name.endswith(".localhost")
    return True
