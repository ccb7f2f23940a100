"""A Ray cluster of three nodes, each in a network namespace. Use it only inside `isolated`, which has no way out."""

import os
import subprocess
import sys
from pathlib import Path

from baton.deploy.ray.local import confining_home
from tests.support.clusters import wait_for

HEAD = "10.77.0.1"
NODES = ["10.77.0.2", "10.77.0.3"]
ADDRESS = f"{HEAD}:6379"
# When its first process ends, so does every process in it.
ISOLATED = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]


def can_isolate():
    command = [*ISOLATED, "nsenter", "-t", "1", "-n", "ip", "link", "add", "name", "pair", "type", "veth"]
    try:
        return subprocess.run(command, capture_output=True, check=False).returncode == 0
    except FileNotFoundError:
        return False


def ip(*commands, inside=()):
    for command in commands:
        subprocess.run([*inside, "ip", *command.split()], check=True)


def cut_off(node):
    ip(f"link set wire{NODES.index(node)} down")


def _ray_start(folder, *words, inside=()):
    start = [sys.executable, "-m", "ray.scripts.scripts", "start", "--object-store-memory", str(80 * 2**20)]
    subprocess.run([*inside, *start, *words], env=os.environ | confining_home(folder), cwd=folder, check=True)


def start_head(folder, *words):
    """Run it once `start_ray` has made the network."""
    assert os.getpid() == 1, "this must run inside ISOLATED"
    head = ["--head", "--include-dashboard=false", "--disable-usage-stats", "--num-cpus=0", "--num-gpus=0"]
    _ray_start(folder, *head, "--node-ip-address", HEAD, *words)


def start_ray(folder, *head_words):
    """The head is in this namespace and has no CPUs. The other two pretend to have eight GPUs each.

    Returns the words that run a command on each of those two.
    """
    assert os.getpid() == 1, "this must run inside ISOLATED"
    ip("link set lo up", "link add hub type bridge", f"addr add {HEAD}/24 dev hub", "link set hub up")
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_AUTH_TOKEN="for-this-test", RAY_TMPDIR=str(folder))
    os.environ.setdefault("XDG_CACHE_HOME", str(Path.home() / ".cache"))
    start_head(folder, *head_words)
    entries = {}
    for index, node in enumerate(NODES):
        holder = subprocess.Popen(["unshare", "--net", "sleep", "infinity"])
        wait_for(lambda holder=holder: os.readlink(f"/proc/{holder.pid}/ns/net") != os.readlink("/proc/1/ns/net"))
        entries[node] = inside = ["nsenter", "-t", str(holder.pid), "-n"]
        ip(
            f"link add name wire{index} type veth peer name eth0 netns {holder.pid}",
            f"link set wire{index} master hub up",
        )
        ip("link set lo up", f"addr add {node}/24 dev eth0", "link set eth0 up", inside=inside)
        words = ["--address", ADDRESS, "--node-ip-address", node, "--num-cpus=1", "--num-gpus=8"]
        _ray_start(folder, *words, inside=inside)  # in turn, as they share a folder
    return entries
