import errno
import os
import socket
from unittest.mock import Mock

import pytest

from baton.errors import StorageError
from baton.transport import keys
from baton.transport.keys import MadeKeys, find_key, key_file

KEYS = MadeKeys("for-admins", "for-users")


def key_for(name, address):
    found = find_key(name, address)
    return found and found.key


@pytest.fixture(autouse=True)
def state_home(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))


@pytest.mark.parametrize(
    ("listening", "called", "is_found"),
    [
        ("127.0.0.1", "127.0.0.1:8001", True),
        ("127.0.0.1", "grpcs://localhost:8001", True),
        ("::1", "[::1]:8001", True),
        ("0.0.0.0", "127.0.0.1:8001", True),
        ("::", "127.0.0.1:8001", True),
        ("127.0.0.1", "127.0.0.1:18001", False),
        ("127.0.0.1", "127.0.0.2:8001", False),
        ("0.0.0.0", "[::1]:8001", False),
        ("127.0.0.1", "192.0.2.1:8001", False),
        ("0.0.0.0", "192.0.2.1:8001", False),
        ("127.0.0.1", "127.0.0.1:*", False),
    ],
)
def test_a_key_is_found_only_for_the_address_that_it_was_made_for(listening, called, is_found):
    KEYS.store(listening, 8001)
    found = key_for("admin-key", called), key_for("api-key", called)
    assert found == (("for-admins", "for-users") if is_found else (None, None))


def test_a_name_with_several_addresses_is_dialed_at_the_clusters_own(monkeypatch):
    monkeypatch.setattr(keys, "_addresses_of", lambda host: {"::1", "127.0.0.1"} if host == "localhost" else {host})
    KEYS.store("127.0.0.1", 8001)
    assert find_key("admin-key", "localhost:8001").ip == "127.0.0.1"


def test_a_router_that_starts_again_writes_nothing(monkeypatch):
    KEYS.store("127.0.0.1", 8001)
    monkeypatch.setattr(keys, "replacing", Mock(side_effect=OSError(errno.ENOSPC, "No space left on device")))
    KEYS.store("127.0.0.1", 8001)
    with pytest.raises(StorageError, match=r"No space left.*XDG_STATE_HOME"):
        MadeKeys("new").store("127.0.0.1", 8001)


def test_a_cluster_with_the_operators_key_removes_one_that_was_left():
    KEYS.store("127.0.0.1", 8001)
    MadeKeys().store("127.0.0.1", 8001)
    assert key_for("admin-key", "127.0.0.1:8001") is None


def test_the_files_are_private():
    KEYS.store("127.0.0.1", 8001)
    path = key_file("admin-key", "127.0.0.1", 8001)
    assert (path.stat().st_mode & 0o777, path.parent.stat().st_mode & 0o777) == (0o600, 0o700)


def test_the_key_of_a_cluster_that_was_killed_does_not_hide_the_next_ones():
    KEYS.store("127.0.0.1", 8001)
    os.utime(key_file("admin-key", "127.0.0.1", 8001), (0, 0))
    MadeKeys("new").store("0.0.0.0", 8001)
    assert key_for("admin-key", "127.0.0.1:8001") == "new"
    os.utime(key_file("admin-key", "0.0.0.0", 8001), (1, 1))
    KEYS.store("127.0.0.1", 8001)  # with the key that its file has already
    assert key_for("admin-key", "127.0.0.1:8001") == "for-admins"


def test_a_cluster_that_ends_removes_its_own_keys_alone():
    KEYS.store("127.0.0.1", 8001)
    MadeKeys("of-the-one-before").forget("127.0.0.1", 8001, keeps_api_key=False)
    assert key_for("admin-key", "127.0.0.1:8001") == "for-admins"
    KEYS.forget("127.0.0.1", 8001, keeps_api_key=True)
    assert (key_for("admin-key", "127.0.0.1:8001"), key_for("api-key", "127.0.0.1:8001")) == (None, "for-users")


def test_machines_that_share_a_home_keep_their_own_admin_keys(monkeypatch):
    for machine in ("first", "second"):
        monkeypatch.setattr(socket, "gethostname", lambda machine=machine: machine)
        MadeKeys(f"of-{machine}").store("127.0.0.1", 8001)
    monkeypatch.setattr(socket, "gethostname", lambda: "first")
    assert key_for("admin-key", "127.0.0.1:8001") == "of-first"
