"""The cores and the memory that this process may use: the machine's, within the limits of its container."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

MEMBERSHIPS = Path("/proc/self/cgroup")
CGROUPS = Path("/sys/fs/cgroup")
NUMA_NODES = Path("/sys/devices/system/node")


class Memory(NamedTuple):
    total: int
    available: int


def available_cores() -> int:
    """A quota is rounded down: a step waits for all its threads, so one that is throttled stalls the others."""
    counts = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for group in _groups("cpu"):
        words = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if len(words) == 2 and words[0].isdecimal():  # no limit is "max" or -1
            counts.append(int(words[0]) // int(words[1]))
    return max(min(counts), 1)


def cores_by_socket() -> list[set[int]]:
    """Return the usable cores of each part of the machine that has memory of its own. Only Linux tells."""
    nodes = sorted(NUMA_NODES.glob("node[0-9]*"), key=lambda node: int(node.name.removeprefix("node")))
    cores = [{int(core.name.removeprefix("cpu")) for core in node.glob("cpu[0-9]*")} for node in nodes]
    return [usable for each in cores if (usable := each & os.sched_getaffinity(0))]


def memory() -> Memory:
    machine = psutil.virtual_memory()
    limits = [Memory(machine.total, machine.available)]
    for group in _groups("memory"):
        limit = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
        used = _words(group / "memory.current") or _words(group / "memory.usage_in_bytes")
        if limit and limit[0].isdecimal() and used:
            words = _words(group / "memory.stat")
            stats = dict(zip(words[::2], map(int, words[1::2]), strict=True))
            # The kernel drops cached files before it refuses memory.
            cached = sum(stats.get(f"total_{name}", stats.get(name, 0)) for name in ("inactive_file", "active_file"))
            limits.append(Memory(int(limit[0]), max(int(limit[0]) - int(used[0]) + cached, 0)))
    return Memory(*map(min, zip(*limits, strict=True)))


def _groups(controller: str) -> Iterator[Path]:
    """This process's cgroup and all above it, in either version. Inside a container, only the top one may exist."""
    for line in MEMBERSHIPS.read_text().splitlines() if MEMBERSHIPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (CGROUPS / (controllers and controller) / each for each in (own, *own.parents))


def _words(file: Path) -> list[str]:
    try:
        return file.read_text().split()
    except OSError:
        return []
