"""Limits as the kernel's documentation of both versions of cgroups spells them."""

import os

import psutil
import pytest

from baton.worker import resources

MIB = 2**20


@pytest.fixture
def container(tmp_path, monkeypatch):
    def make(memberships, files):
        for name, content in (files | {"memberships": memberships}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    monkeypatch.setattr(resources, "MEMBERSHIPS", tmp_path / "memberships")
    monkeypatch.setattr(resources, "CGROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    return make


def test_version_2_keeps_within_every_group_above(container):
    own = {"cpu.max": "max 100000", "memory.max": "max", "memory.current": MIB}
    above = {"cpu.max": "250000 100000", "memory.max": 100 * MIB, "memory.current": 60 * MIB}
    above["memory.stat"] = f"anon 1\ninactive_file {10 * MIB}\nactive_file {5 * MIB}"
    files = {f"pod/app/{name}": each for name, each in own.items()} | {
        f"pod/{name}": each for name, each in above.items()
    }
    container("0::/pod/app", files)
    assert (resources.available_cores(), resources.memory()) == (2, (100 * MIB, 55 * MIB))


def test_version_1_in_a_container_that_sees_only_its_own_group(container):
    files = {"cpu/cpu.cfs_quota_us": 50_000, "cpu/cpu.cfs_period_us": 100_000}
    files |= {"memory/memory.limit_in_bytes": 100 * MIB, "memory/memory.usage_in_bytes": 30 * MIB}
    container("5:memory:/docker/abc\n4:cpu,cpuacct:/docker/abc", files)
    assert (resources.available_cores(), resources.memory()) == (1, (100 * MIB, 70 * MIB))


def test_without_a_limit_the_machine_counts(container):
    files = {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100_000}
    files |= {"memory/memory.limit_in_bytes": 2**63 - 4096, "memory/memory.usage_in_bytes": MIB}
    container("5:memory:/\n4:cpu:/", files)
    assert (resources.available_cores(), resources.memory().total) == (64, psutil.virtual_memory().total)
