"""The keys that Baton makes for a cluster that was given none, and the private files in which its clients find them.

Each router has a folder that is named after its gRPC address, such as `127.0.0.1:8001`. A client takes a key only from
the folder of the address that it calls, so no key is sent to another machine or another port.
"""

import ipaddress
import os
import socket
import tempfile
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import psutil

from baton.storage.cache import replacing
from baton.storage.state import state_folder, storing

KeyName = Literal["admin-key", "api-key"]


def servers_key_in_environment() -> str | None:
    """Return the API key that a server takes from its environment. A blank one is kept, so that it is refused."""
    return os.environ.get("BATON_API_KEY", os.environ.get("VLLM_API_KEY") or None)


def _keys_folder() -> Path:
    return state_folder("keys").expanduser()


def _storing_keys() -> AbstractContextManager[None]:
    return storing(_keys_folder(), advice="set XDG_STATE_HOME, or give the keys yourself")


def key_file(name: KeyName, host: str, port: int) -> Path:
    """`host` and `port` are those that the router's gRPC door listens on."""
    return _keys_folder() / f"{host}:{port}" / _file_name(name)


def _file_name(name: KeyName) -> str:
    """Machines that share a home can each have a cluster at the same address, and each has its own admin key."""
    return f"{name}-{socket.gethostname()}" if name == "admin-key" else name


@dataclass(frozen=True, repr=False)  # keys stay out of logs
class MadeKeys:
    """Each key is None if the operator gave one, or if none is needed."""

    admin_key: str | None = None
    api_key: str | None = None

    def store(self, host: str, port: int) -> None:
        keys: dict[KeyName, str | None] = {"admin-key": self.admin_key, "api-key": self.api_key}
        for name, key in keys.items():
            if key:
                _write_key(key_file(name, host, port), key)
        if not self.admin_key:  # the key of a cluster that was killed would hide the operator's
            with suppress(OSError):
                key_file("admin-key", host, port).unlink()

    def check_storable(self) -> None:
        """Refuse a full or read-only home before a start has loaded anything."""
        if self.admin_key or self.api_key:
            with _storing_keys():
                _keys_folder().mkdir(0o700, parents=True, exist_ok=True)
                with tempfile.TemporaryFile(dir=_keys_folder(), buffering=0) as trial:
                    trial.write(b"trial")

    def forget(self, host: str, port: int, keeps_api_key: bool) -> None:
        """Remove this cluster's files, but not those of another that has taken its address."""
        keys: dict[KeyName, str | None] = {"admin-key": self.admin_key}
        if not keeps_api_key:
            keys["api-key"] = self.api_key
        for name, key in keys.items():
            path = key_file(name, host, port)
            if key and read_key(path) == key:
                path.unlink(missing_ok=True)
        with suppress(OSError):  # the folder still has a key
            key_file("admin-key", host, port).parent.rmdir()


def _write_key(path: Path, key: str) -> None:
    """Write only a key that has changed, so that a router can start again while the disk is full."""
    if read_key(path) == key:
        with suppress(OSError):
            path.touch()  # `find_key` takes the newest file
        return
    with _storing_keys(), replacing(path) as file:
        file.write(f"{key}\n".encode())


def read_key(path: Path) -> str | None:
    try:
        return path.read_text().strip() or None
    except OSError:
        return None


@dataclass(frozen=True, repr=False)
class FoundKey:
    key: str
    ip: str  # the caller must dial this one, because another program may listen on the host's other addresses


def find_key(name: KeyName, address: str) -> FoundKey | None:
    """Return the key that this user's cluster made for `address`, if that cluster listens on this machine."""
    host, _, port = address.rpartition("/")[2].rpartition(":")
    if not port.isdecimal():
        return None
    files = _keys_folder().glob(f"*:{port}/{_file_name(name)}")
    # A cluster that was killed leaves its files, so the newest are those of the one that runs.
    for file in sorted(files, key=os.path.getmtime, reverse=True):
        listening_host = file.parent.name.rpartition(":")[0]
        ips = [ip for ip in _addresses_of(host.strip("[]")) if _listens_on(listening_host, ip)]
        if ips and (key := read_key(file)):
            return FoundKey(key, min(ips))
    return None


def _listens_on(listening_host: str, ip: str) -> bool:
    listening = _addresses_of(listening_host or "0.0.0.0")
    if ip in listening:
        return True
    takes_its_family = "::" in listening or ("0.0.0.0" in listening and ":" not in ip)  # gRPC's :: takes IPv4 too
    if not takes_its_family:
        return False
    own = {each.address for interface in psutil.net_if_addrs().values() for each in interface}
    return ip in own or ipaddress.ip_address(ip).is_loopback


def _addresses_of(host: str) -> set[str]:
    try:
        return {str(found[4][0]) for found in socket.getaddrinfo(host, None)}
    except (OSError, UnicodeError):
        return set()
