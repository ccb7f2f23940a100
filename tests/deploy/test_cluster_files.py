"""The files in deploy/ against their tools' schemas, and against each other. Nothing here starts a cluster."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import jsonschema
import pytest
import yaml

from baton.config.files.reading import load_config
from tests.support.ray_nodes import ISOLATED, can_isolate

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
LAUNCHERS = sorted((DEPLOY / "launcher").glob("*.yaml"))
MANIFEST, SERVICE = yaml.safe_load_all((DEPLOY / "kubernetes/raycluster.yaml").read_text())
REDIS, REDIS_SERVICE, _ = yaml.safe_load_all((DEPLOY / "kubernetes/redis.yaml").read_text())
(REDIS_CONTAINER,) = REDIS["spec"]["template"]["spec"]["containers"]

# What `ray up` does with a file before it contacts anything. Ray stays out of the tests' own process.
_CHECK_LAUNCHERS = """
import json, sys, yaml
from ray.autoscaler._private.util import prepare_config, validate_config
from ray.scripts.scripts import start

configs = [prepare_config(yaml.safe_load(open(path))) for path in sys.argv[1:]]
for config in configs:
    validate_config(config)
print(json.dumps([configs, [flag for option in start.params for flag in option.opts]]))
"""


def check_launchers(*paths):
    return subprocess.run([sys.executable, "-c", _CHECK_LAUNCHERS, *paths], capture_output=True, text=True)


def read_launcher(name):
    return yaml.safe_load((DEPLOY / "launcher" / f"{name}.yaml").read_text())


def gpus_needed(name):
    config = load_config(DEPLOY / "configs" / f"{name}.yaml", {})
    engines = {role: config.engine_of(role) for role in ("context", "generation")}
    return sum(config.count_of(role) * e.num_ranks for role, e in engines.items() if e.device != "cpu")


def test_every_config_loads_and_takes_the_gpus_that_it_is_named_for():
    needed = {path.stem: gpus_needed(path.stem) for path in (DEPLOY / "configs").glob("*.yaml")}
    assert needed == {
        "laptop": 0,
        "cpu-nodes": 0,
        "two-gpus": 2,
        "tensorrt-llm": 2,
        "two-nodes": 16,
        "across-nodes": 16,
    }


def test_the_launcher_files_pass_rays_own_checks():
    checked = check_launchers(*LAUNCHERS)
    assert checked.returncode == 0, checked.stderr
    configs, start_flags = json.loads(checked.stdout.splitlines()[-1])
    assert [config["provider"]["type"] for config in configs] == ["aws", "local", "local"]
    for config in configs:
        commands = " ".join(config["head_start_ray_commands"] + config["worker_start_ray_commands"])
        assert {"--head", "--address"} <= set(re.findall(r"--[\w-]+", commands)) <= set(start_flags)
        assert sum(kind["min_workers"] for kind in config["available_node_types"].values()) == 1
        if config["docker"]:  # the image has Ray, and Ray's default commands would install another
            assert config["head_setup_commands"] == config["worker_setup_commands"] == []
    manifest_flags = {f"--{name}" for name in MANIFEST["spec"]["headGroupSpec"]["rayStartParams"]}
    assert manifest_flags <= set(start_flags)


def test_the_file_with_docker_starts_its_nodes_as_the_one_without():
    """Only no-docker.yaml is ever run, in tests/docs/test_ray_up.py. This passes on what that run has shown."""
    with_docker, without = read_launcher("on-premises"), read_launcher("no-docker")
    for key in ("auth_mode", "provider", "auth", "head_start_ray_commands", "worker_start_ray_commands"):
        assert with_docker[key] == without[key]


def test_rays_checks_refuse_a_misspelt_key(tmp_path):
    (path := tmp_path / "bad.yaml").write_text(LAUNCHERS[0].read_text().replace("run_options", "run_option"))
    assert "'run_option' was unexpected" in check_launchers(path).stderr


def test_the_manifest_fits_the_image_and_the_config_for_two_nodes():
    spec = MANIFEST["spec"]
    router = load_config(DEPLOY / "configs/two-nodes.yaml", {}).router
    groups = spec["workerGroupSpecs"]
    pods = [group["template"]["spec"]["containers"][0] for group in groups for _ in range(group["replicas"])]
    assert sum(pod["resources"]["limits"]["nvidia.com/gpu"] for pod in pods) == gpus_needed("two-nodes")
    assert {router.port, router.grpc_port} <= {port["port"] for port in SERVICE["spec"]["ports"]}
    assert SERVICE["spec"]["selector"]["ray.io/group"] == groups[0]["groupName"] and groups[0]["maxReplicas"] == 1
    assert spec["enableInTreeAutoscaling"] and all(group["minReplicas"] == group["replicas"] for group in groups)
    assert f"ray=={spec['rayVersion']}" in (ROOT / "constraints.txt").read_text().split()


def test_the_manifests_head_has_room_for_nothing_and_finds_its_redis():
    head = MANIFEST["spec"]["headGroupSpec"]
    assert head["rayStartParams"]["num-cpus"] == "0"
    assert "nvidia.com/gpu" not in head["template"]["spec"]["containers"][0]["resources"]["limits"]
    options = MANIFEST["spec"]["gcsFaultToleranceOptions"]
    (port,) = REDIS_SERVICE["spec"]["ports"]
    assert options["redisAddress"] == f"{REDIS_SERVICE['metadata']['name']}:{port['port']}"
    assert REDIS_CONTAINER["env"] == [{"name": "REDIS_PASSWORD", **options["redisPassword"]}]


# Starts the command that it is given, and prints what the server answers without the password and with it.
_ASK_REDIS = r"""
ip link set lo up
"$@" > redis.log &
until exec 3<> /dev/tcp/127.0.0.1/6379; do kill -0 $! || exit 1; sleep 0.1; done 2> /dev/null
printf 'PING\r\nAUTH %s\r\nCONFIG GET appendfsync\r\nQUIT\r\n' "$REDIS_PASSWORD" >&3
cat <&3
"""


@pytest.mark.acceptance
@pytest.mark.skipif(not shutil.which("redis-server"), reason="needs redis-server on the PATH")
@pytest.mark.skipif(not can_isolate(), reason="needs ip, nsenter and the right to make namespaces")
def test_the_manifests_redis_never_runs_without_a_password(tmp_path):
    def ask(password):
        command = [*ISOLATED, "bash", "-c", _ASK_REDIS, "ask", *REDIS_CONTAINER["command"]]
        environment = os.environ | {"REDIS_PASSWORD": password, "LC_ALL": "C"}
        return subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True, timeout=60)

    assert re.match(r"-NOAUTH.*\n\+OK\n(.*\n)+always\n", ask("for-this-test").stdout)
    refused = ask("")
    assert refused.returncode == 1 and "must not be empty" in refused.stderr


@pytest.mark.parametrize("path", LAUNCHERS, ids=lambda path: path.stem)
def test_a_launcher_uses_redis_only_if_told_to_and_only_with_a_password(path, tmp_path):
    def start(kind):
        """Run the last command with a shell function for `ray`, which prints what Ray would get."""
        pretend = 'ray() { printf "%s\\n" "$@" "wait=$RAY_gcs_rpc_server_reconnect_timeout_s"; }'
        command = read_launcher(path.stem)[f"{kind}_start_ray_commands"][-1]
        words = ["bash", "-c", f"{pretend}; {command}"]
        return subprocess.run(words, env={"HOME": str(tmp_path)}, capture_output=True, text=True).stdout.splitlines()

    *flags, wait = start("head")
    assert wait == start("worker")[-1] == "wait="
    assert all(flags) and not any(flag.startswith("--redis") for flag in flags)
    settings = "export RAY_REDIS_ADDRESS=192.0.2.1:6379 RAY_gcs_rpc_server_reconnect_timeout_s=600"
    (tmp_path / "redis.env").write_text(settings)
    assert start("head") == []
    (tmp_path / "redis.env").write_text(f"{settings} REDIS_PASSWORD='two words'")
    assert start("head") == [*flags, "--redis-password=two words", "wait=600"]
    assert start("worker")[-1] == "wait=600"


def test_the_image_and_the_nodes_without_docker_get_all_that_the_package_is_built_from():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    packages = {name.partition(".")[0] for name in project["tool"]["setuptools"]["packages"]["find"]["include"]}
    packages |= {link.resolve().name for link in (ROOT / "baton").iterdir() if link.is_symlink()}
    let_in = set(re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.MULTILINE))
    assert let_in == packages | {"pyproject.toml", "constraints.txt", project["project"]["readme"]}
    assert read_launcher("no-docker")["file_mounts"] == {f"~/baton-source/{name}": name for name in let_in}


def _strict(schema):
    """Refuse unknown fields, as kubectl does. JSON Schema alone allows them."""
    if not isinstance(schema, dict):
        return schema
    closed = {"additionalProperties": False} if schema.get("type") == "object" and "properties" in schema else {}
    return {key: _strict(value) for key, value in schema.items()} | closed


@pytest.mark.acceptance
@pytest.mark.skipif("KUBERAY_CRD" not in os.environ, reason="set KUBERAY_CRD to KubeRay's ray.io_rayclusters.yaml")
def test_the_manifest_passes_kuberays_schema():
    definition = yaml.safe_load(Path(os.environ["KUBERAY_CRD"]).read_text())["spec"]
    versions = {f"{definition['group']}/{each['name']}": each for each in definition["versions"] if each["served"]}
    validator = jsonschema.Draft4Validator(_strict(versions[MANIFEST["apiVersion"]]["schema"]["openAPIV3Schema"]))
    assert MANIFEST["kind"] == definition["names"]["kind"]
    validator.validate(MANIFEST)
    assert not validator.is_valid(json.loads(json.dumps(MANIFEST).replace("envFrom", "envForm")))
