"""Follows "Without Docker" in docs/cluster-files.md: `ray up`, `baton up`, a gRPC client and `ray down`.

The hosts have the addresses, the user and the key that the page names, so no command or file is changed.
"""

import json
import re
import shutil
import subprocess

import huggingface_hub.constants
import pytest
import torch
import transformers
import yaml

from baton.models.hub import describe
from tests.docs.pages import ROOT, code_blocks_under, matches
from tests.support.clusters import wait_for
from tests.support.models import load_reference
from tests.support.ssh_hosts import HOME, ssh_hosts, what_is_missing

PAGE = ROOT / "docs/cluster-files.md"
LAUNCHER = yaml.safe_load((ROOT / "deploy/launcher/no-docker.yaml").read_text())
MODEL = yaml.safe_load((ROOT / "deploy/configs/cpu-nodes.yaml").read_text())["model"]
NODES = [LAUNCHER["provider"]["head_ip"], *LAUNCHER["provider"]["worker_ips"]]
WORKSTATION = "192.0.2.1"
CHECKOUT = "checkout"  # in the workstation's home
MISSING = what_is_missing()


def greedy_reply(prompt, max_tokens):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    prompt_ids = tokenizer.encode(prompt)
    token_ids = load_reference(MODEL).generate(torch.tensor([prompt_ids]), max_new_tokens=max_tokens, do_sample=False)
    return tokenizer.decode(token_ids[0, len(prompt_ids) :])


def in_checkout(workstation, command):
    return workstation.run(f"source ~/baton-env/bin/activate\n{command}", folder=f"{HOME}/{CHECKOUT}")


def follow(workstation, heading):
    """Take the blocks under a heading as test_walkthroughs.py does. Return what the last command printed."""
    output = None
    for block in code_blocks_under(PAGE, heading):
        if block.language == "python":
            (workstation.home / CHECKOUT / re.match(r"# (\S+)\n", block.code)[1]).write_text(block.code)
        elif block.language == "sh":
            print(f"$ {block.code}")
            output = in_checkout(workstation, block.code)
        else:
            assert matches(block.code, output, varies=False), f"the page shows\n{block.code}\nbut got\n{output}"
    return output


@pytest.fixture
def hosts(tmp_path):
    """Yield a workstation that has a checkout, and two nodes that have no Baton yet."""
    describe(MODEL)  # The hosts cannot download the model, so they read this machine's copy.
    models = huggingface_hub.constants.HF_HUB_CACHE
    offline = {"HF_HUB_CACHE": models, "HF_HUB_OFFLINE": "1", "PIP_NO_INDEX": "1"}
    offline["PIP_NO_BUILD_ISOLATION"] = "0"  # pip reads this backwards: 0 builds with the setuptools that is installed
    with ssh_hosts(tmp_path, WORKSTATION, NODES, shared_folders=[models], environment=offline) as (workstation, nodes):
        for host in (workstation, *nodes):
            host.lend_packages("baton-env")
        unwanted = shutil.ignore_patterns(".*", "__pycache__", "build")
        shutil.copytree(ROOT, workstation.home / CHECKOUT, symlinks=True, ignore=unwanted)
        yield workstation, nodes


@pytest.mark.acceptance
@pytest.mark.timeout(1200)  # each node compiles its own kernels
@pytest.mark.skipif(MISSING is not None, reason=str(MISSING))
def test_ray_up_baton_up_and_a_client(hosts):
    expected = greedy_reply("The capital of France is", max_tokens=12)
    workstation, nodes = hosts
    idle = [node.processes() for node in nodes]

    assert follow(workstation, "### Start and ask") == f"{expected}\n"
    assert "AuthenticationError" in in_checkout(workstation, "! python ask.py 2>&1")
    workers = json.loads(nodes[0].run("baton-env/bin/baton status --json"))["workers"]
    assert sorted(worker["address"].rpartition(":")[0] for worker in workers) == NODES
    (generation,) = [worker for worker in workers if worker["role"] == "generation"]
    assert generation["kv_bytes_received"] > 0
    assert not generation.get("kv_bytes_shared")
    assert all("raylet" in node.processes() for node in nodes)

    follow(workstation, "### Stop")
    wait_for(lambda: [node.processes() for node in nodes] == idle)


@pytest.fixture
def redis(hosts, tmp_path):
    """Run Redis on the workstation's network, with the address and the password that the page names."""
    server = ["redis-server", "--bind", WORKSTATION, "--requirepass", "your password", "--loglevel", "warning"]
    inside = ["nsenter", "--target", str(hosts[0].pid), "--net", "env", "LC_ALL=C"]
    with subprocess.Popen([*inside, *server], cwd=tmp_path) as process:
        yield
        process.kill()


@pytest.mark.acceptance
@pytest.mark.timeout(1200)
@pytest.mark.skipif(MISSING is not None, reason=str(MISSING))
@pytest.mark.skipif(not shutil.which("redis-server"), reason="needs redis-server on the PATH")
def test_with_redis_ray_up_starts_a_lost_head_again_and_leaves_baton_alone(hosts, redis):
    workstation, (head, node) = hosts
    write_settings, restart_head = (block.code for block in code_blocks_under(PAGE, "## Redis with `ray up`"))
    in_checkout(workstation, write_settings)
    file = workstation.home / CHECKOUT / "deploy/launcher/no-docker.yaml"
    with_redis = file.read_text().replace("# ~/redis.env", "~/redis.env")
    file.write_text(with_redis.replace("--head", "--head --num-cpus=0 --num-gpus=0"))
    in_checkout(workstation, "ray up -y deploy/launcher/no-docker.yaml")

    def await_both_nodes():
        head.run("""timeout 300 sh -c 'until baton-env/bin/ray status | grep " 2 local"; do sleep 2; done'""")

    def baton(words):
        return node.run(f"baton-env/bin/baton {words}")

    def processes():
        info = json.loads(baton("status --json"))
        return [each["pid"] for each in (info["controller"], *info["routers"], *info["workers"])]

    await_both_nodes()
    baton("up -c baton-source/deploy/configs/cpu-nodes.yaml --context 0")
    before = processes()
    (gcs,) = [line.split()[0] for line in head.run("ps -e -o pid=,comm=").splitlines() if "gcs_server" in line]
    head.run(f"kill -KILL {gcs}")
    in_checkout(workstation, restart_head)
    assert "generation-1" in baton("scale --generation 2")
    # The new head's autoscaler starts Ray anew on any node that it does not take to be set up already.
    await_both_nodes()
    assert processes()[:-1] == before
