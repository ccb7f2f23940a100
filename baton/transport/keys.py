"""The keys that Baton makes for a cluster that was given none, and the private files in which its clients find them.

Each router has a folder that is named after its gRPC address, such as `127.0.0.1:8001`. A client takes a key only from
the folder of the address that it calls, so no key is sent to another machine or another port.
"""

import ipaddress
import secrets
import socket
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import psutil

from baton.storage.cache import replacing
from baton.storage.state import state_folder, storing

KeyName = Literal["admin-key", "api-key"]


def new_key() -> str:
    return secrets.token_hex(32)


def key_file(name: KeyName, host: str, port: int) -> Path:
    """`host` and `port` are those that the router's gRPC door listens on."""
    return state_folder("keys").expanduser() / f"{host}:{port}" / _file_name(name)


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
                path = key_file(name, host, port)
                with storing(path.parent), replacing(path) as file:
                    file.write(f"{key}\n".encode())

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


def read_key(path: Path) -> str | None:
    try:
        return path.read_text().strip() or None
    except OSError:
        return None


def find_key(name: KeyName, address: str) -> str | None:
    """Return the key that this user's cluster made for `address`, if that cluster listens on this machine."""
    host, _, port = address.rpartition("/")[2].rpartition(":")
    if not port.isdecimal():
        return None
    files = state_folder("keys").expanduser().glob(f"*:{port}/{_file_name(name)}")
    fitting = [file for file in files if _leads_to(host.strip("[]"), file.parent.name.rpartition(":")[0])]
    # A cluster that was killed leaves its files, so the newest are those of the one that runs.
    return read_key(max(fitting, key=lambda file: file.stat().st_mtime)) if fitting else None


def _leads_to(host: str, listening_host: str) -> bool:
    called = _addresses_of(host)
    listening = _addresses_of(listening_host or "0.0.0.0")
    if not any(ipaddress.ip_address(each).is_unspecified for each in listening):
        return bool(called & listening)
    own = {each.address for interface in psutil.net_if_addrs().values() for each in interface} | listening
    return bool(called) and all(each in own or ipaddress.ip_address(each).is_loopback for each in called)


def _addresses_of(host: str) -> set[str]:
    try:
        return {str(found[4][0]) for found in socket.getaddrinfo(host, None)}
    except (OSError, UnicodeError):
        return set()
