"""Machines for `ray up`, made of namespaces: a user's workstation, and nodes that run `sshd`.

Each host has its own network, processes, host name, /tmp and home. `ray stop` kills by name, and so finds only the
processes of its own host. The hosts share a switch and have no route beyond it.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

from baton.deploy.ray.local import confining_home
from tests.support.ray_nodes import ISOLATED, can_isolate, ip

USER = "ubuntu"
HOME = "/tmp/home"  # the same path on every host, and another folder on each
SSHD = "/usr/sbin/sshd"
SYSTEM_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
PACKAGES = os.path.realpath(sysconfig.get_path("purelib"))

# The first process of a host. Its arguments are the host's name, its folder, and the folders that it may only read.
# Those may lie in /tmp, so they are mounted in the new /tmp before that hides the old one.
_BOOT = """
set -e
name=$1 own=$2
shift 2
hostname "$name"
for shared; do
    mount --bind -o ro "$shared" "$shared"
    if [[ $shared == /tmp/* ]]; then mkdir -p "$own$shared" && mount --bind -o ro "$shared" "$own$shared"; fi
done
mount --bind "$own/passwd" /etc/passwd
mount --bind "$own/hosts" /etc/hosts
mount -t tmpfs -o mode=755 none /run
mount -t tmpfs none /dev/shm
mount --rbind "$own/tmp" /tmp
mkdir /run/sshd
echo booted
read -r || true  # The host lives until the test closes this pipe, or dies. Meanwhile the shell reaps orphans.
"""


def what_is_missing():
    """Return why this machine cannot make the hosts, or None if it can."""
    if missing := [name for name in (SSHD, "ssh", "rsync", "ps") if not shutil.which(name, path=SYSTEM_PATH)]:
        return f"needs {', '.join(missing)}, from openssh-server, openssh-client, rsync or procps"
    return None if can_isolate() else "needs ip, nsenter and the right to make namespaces"


class Host:
    """One machine. `home` is its home folder as the test sees it, and `environment` is what its user's shell sets."""

    def __init__(self, address, folder, environment):
        self.address = address
        self.name = "host-" + address.replace(".", "-")
        self.folder = folder / self.name
        self.home = self.folder / HOME.lstrip("/")
        self.environment = {"HOME": HOME, "LANG": "C.UTF-8", "RAY_USAGE_STATS_ENABLED": "0"} | environment
        self.pid = None
        (self.home / ".ssh").mkdir(parents=True)
        confining_home(self.home)

    @contextmanager
    def booted(self, shared_folders):
        # The user has root's id, because the tests' Python may lie in a folder that only root can read.
        users = f"{USER}:*:0:0::{HOME}:/bin/bash\nsshd:*:100:65534::/run/sshd:/usr/sbin/nologin\n"
        (self.folder / "passwd").write_text(users)
        # Without a default route, Ray finds a node's address by its host name.
        (self.folder / "hosts").write_text(f"127.0.0.1 localhost\n{self.address} {self.name}\n")
        command = [*ISOLATED, "--uts", "--ipc", "bash", "-c", _BOOT, "boot", self.name, self.folder, *shared_folders]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as unshare:
            assert unshare.stdout.readline() == "booted\n"
            (first_process,) = psutil.Process(unshare.pid).children()
            self.pid = first_process.pid
            yield

    def ip(self, *commands):
        ip(*commands, inside=["nsenter", "--target", str(self.pid), "--net"])

    def run(self, script, folder=HOME):
        """Run a shell script on this host, and return its standard output."""
        inside = [shutil.which("nsenter"), "--target", str(self.pid), "--net", "--pid", "--mount", "--uts", "--ipc"]
        shell = ["bash", "-e", "-o", "pipefail", "-c", f"cd {folder}\n{script}"]
        # A pipe would stay open for as long as the connections that ssh keeps for later commands.
        with (self.folder / "output").open("w+") as output:
            result = subprocess.run([*inside, *shell], env=self.environment, stdin=subprocess.DEVNULL, stdout=output)
            output.seek(0)
            printed = output.read()
        assert result.returncode == 0, f"{script}\n{printed}"
        return printed

    def start_sshd(self, public_key):
        (self.home / ".ssh/authorized_keys").write_text(public_key)
        (self.home / ".bashrc").write_text("".join(f"export {k}='{v}'\n" for k, v in self.environment.items()))
        self.run(
            "ssh-keygen -q -t ed25519 -N '' -f /run/host-key\n"
            f"{SSHD} -f /dev/null -h /run/host-key -E /tmp/sshd.log -o StrictModes=no -o PasswordAuthentication=no"
        )

    def processes(self):
        """Return the names of this host's processes."""
        return set(self.run("ps -e -o comm=").splitlines())

    def lend_packages(self, name):
        """Make a virtual environment in the home that already has all that Baton depends on.

        No package index is in reach, so this stands in for pip's downloads. Baton itself cannot be imported there,
        because Python does not read the `.pth` files of a folder that another `.pth` file names.
        """
        self.run(f"python3 -m venv --without-pip {name}")
        packages = sysconfig.get_path("purelib", "venv", {"base": self.home / name})
        Path(packages, "lent.pth").write_text(PACKAGES)
        for program, module in ("ray", "ray.scripts.scripts"), ("pip", "pip"):
            script = self.home / name / "bin" / program
            script.write_text(f'#!/bin/sh\nexec {HOME}/{name}/bin/python -m {module} "$@"\n')
            script.chmod(0o755)


@contextmanager
def ssh_hosts(folder, workstation_address, node_addresses, shared_folders, environment):
    """Yield a workstation and the nodes, which let it in with its key `~/.ssh/id_ed25519`.

    The addresses must share their first three numbers. Every process on the hosts ends with the block.
    """
    base_python = Path(os.path.realpath(sys.executable)).parent
    environment = {"PATH": f"{base_python}:{SYSTEM_PATH}"} | environment
    workstation, *nodes = hosts = [Host(each, folder, environment) for each in (workstation_address, *node_addresses)]
    with ExitStack() as stack:
        for host in hosts:
            stack.enter_context(host.booted([*shared_folders, PACKAGES]))
        workstation.ip("link set lo up", "link add hub type bridge", "link set hub up")
        workstation.ip(f"addr add {workstation.address}/24 dev hub")
        workstation.run("ssh-keygen -q -t ed25519 -N '' -f .ssh/id_ed25519")
        for index, node in enumerate(nodes):
            workstation.ip(f"link add name wire{index} type veth peer name eth0 netns {node.pid}")
            workstation.ip(f"link set wire{index} master hub up")
            node.ip("link set lo up", f"addr add {node.address}/24 dev eth0", "link set eth0 up")
            node.start_sshd((workstation.home / ".ssh/id_ed25519.pub").read_text())
            workstation.run(f"ssh -q -o StrictHostKeyChecking=accept-new {node.address} true")  # it learns the host key
        yield workstation, nodes
