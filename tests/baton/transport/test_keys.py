import os
import socket

import pytest

from baton.transport.keys import MadeKeys, find_key, key_file

KEYS = MadeKeys("for-admins", "for-users")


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
        ("127.0.0.1", "192.0.2.1:8001", False),
        ("0.0.0.0", "192.0.2.1:8001", False),
        ("127.0.0.1", "127.0.0.1:*", False),
    ],
)
def test_a_key_is_found_only_for_the_address_that_it_was_made_for(listening, called, is_found):
    KEYS.store(listening, 8001)
    found = find_key("admin-key", called), find_key("api-key", called)
    assert found == (("for-admins", "for-users") if is_found else (None, None))


def test_the_files_are_private():
    KEYS.store("127.0.0.1", 8001)
    path = key_file("admin-key", "127.0.0.1", 8001)
    assert (path.stat().st_mode & 0o777, path.parent.stat().st_mode & 0o777) == (0o600, 0o700)


def test_the_key_of_a_cluster_that_was_killed_does_not_hide_the_next_ones():
    KEYS.store("127.0.0.1", 8001)
    os.utime(key_file("admin-key", "127.0.0.1", 8001), (0, 0))
    MadeKeys("new").store("0.0.0.0", 8001)
    assert find_key("admin-key", "127.0.0.1:8001") == "new"


def test_a_cluster_that_ends_removes_its_own_keys_alone():
    KEYS.store("127.0.0.1", 8001)
    MadeKeys("of-the-one-before").forget("127.0.0.1", 8001, keeps_api_key=False)
    assert find_key("admin-key", "127.0.0.1:8001") == "for-admins"
    KEYS.forget("127.0.0.1", 8001, keeps_api_key=True)
    assert (find_key("admin-key", "127.0.0.1:8001"), find_key("api-key", "127.0.0.1:8001")) == (None, "for-users")


def test_machines_that_share_a_home_keep_their_own_admin_keys(monkeypatch):
    for machine in ("first", "second"):
        monkeypatch.setattr(socket, "gethostname", lambda machine=machine: machine)
        MadeKeys(f"of-{machine}").store("127.0.0.1", 8001)
    monkeypatch.setattr(socket, "gethostname", lambda: "first")
    assert find_key("admin-key", "127.0.0.1:8001") == "of-first"
