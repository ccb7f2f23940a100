"""What a cluster gets when its operator has not said: keys, TLS, a state folder and a number of workers."""

import pickle
import shutil
from dataclasses import replace

import pytest
import transformers

from baton import StartupError
from baton.config import AccessConfig, ClusterConfig, EngineConfig, RouterConfig
from baton.config.findings import Findings
from baton.deploy.cli.banner import banner
from baton.deploy.cli.cluster import _config
from baton.deploy.deployment import Deployment, Summary
from baton.deploy.preparing import prepare, prepare_restart
from baton.deploy.securing import make_keys
from baton.errors import StorageError
from baton.transport.members import RouterEndpoint
from baton.worker import resources
from tests.support.drivers import fake_gpus

PORTS = RouterConfig(port=0, grpc_port=0)
NIXL = EngineConfig(kv_transport="nixl")


@pytest.fixture
def config(tiny_folder, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return ClusterConfig(tiny_folder, router=PORTS)


@pytest.mark.parametrize(
    ("has_private_ray", "asked", "has_tls"),
    [(False, None, True), (False, False, False), (True, None, False), (True, True, True)],
)
def test_members_use_tls_wherever_their_traffic_can_leave_the_machine(config, has_private_ray, asked, has_tls):
    deployment = prepare(replace(config, access=AccessConfig(cluster_tls=asked)), has_private_ray=has_private_ray)
    assert bool(deployment.trust.certificate) == has_tls


@pytest.mark.parametrize(
    "engines", [{"engine": NIXL}, {"context_engine": NIXL}, {"engine": EngineConfig("tensorrt_llm")}]
)
def test_a_transfer_that_tls_cannot_cover_is_refused(config, engines):
    with pytest.raises(StartupError, match="--no-cluster-tls"):
        prepare(replace(config, **engines))


def test_nixl_needs_tls_turned_off_by_name_also_in_a_restart(config):
    with pytest.raises(StartupError, match="--no-cluster-tls"):
        prepare_restart(prepare(config), replace(config, engine=NIXL))
    in_the_clear = replace(config, engine=NIXL, access=AccessConfig(cluster_tls=False))
    assert prepare(in_the_clear).trust.certificate is None


def test_the_next_cluster_at_an_address_has_the_same_api_key_and_another_admin_key(config):
    config = replace(config, router=RouterConfig(host="0.0.0.0"))
    first = make_keys(config)
    first.store("0.0.0.0", config.router.grpc_port)
    second = make_keys(config)
    assert (second.api_key == first.api_key, second.admin_key == first.admin_key) == (True, False)


@pytest.mark.parametrize(("host", "allowed"), [("127.0.0.1", ()), ("0.0.0.0", ("*",))])
def test_only_a_server_that_is_open_to_the_network_takes_any_host(host, allowed):
    config = ClusterConfig(router=RouterConfig(host=host), access=AccessConfig(allow_unauthenticated=True))
    assert Deployment(config, *[None] * 7).access.hosts == allowed


def test_a_home_that_cannot_keep_a_key_is_refused_before_the_model_is_read(config, monkeypatch, tmp_path):
    (tmp_path / "a-file").touch()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "a-file"))
    with pytest.raises(StorageError, match="XDG_STATE_HOME"):
        prepare(replace(config, model=str(tmp_path / "no-model")))


def test_a_key_in_the_environment_is_never_dropped(tiny_folder, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "of-vllm")
    assert _config(None, tiny_folder, {}, Findings()).access.api_key == ("of-vllm",)
    monkeypatch.setenv("BATON_API_KEY", "")
    with pytest.raises(StartupError, match="BATON_API_KEY"):
        _config(None, tiny_folder, {}, Findings())


def test_every_process_gets_the_launchers_token_and_tracing_but_not_its_folders(config, monkeypatch):
    passed = {"HF_TOKEN": "hf_secret", "OTEL_SERVICE_NAME": "chat"}
    for name, value in (passed | {"XDG_CACHE_HOME_OF_ANOTHER": "/a", "HF_XET_CACHE": "/b"}).items():
        monkeypatch.setenv(name, value)
    deployment = prepare(config)
    assert "hf_secret" not in repr(deployment)
    monkeypatch.setattr("os.environ", environment := {})
    pickle.loads(pickle.dumps(deployment)).enter()
    assert passed.items() <= environment.items()
    assert not any("CACHE" in name for name in environment)


def test_the_state_folder_is_in_each_nodes_home_and_not_in_tmp(config, monkeypatch):
    monkeypatch.delenv("XDG_STATE_HOME")
    deployment = prepare(config)
    monkeypatch.setenv("HOME", "/home/of-a-node")
    assert deployment.store.is_relative_to("/home/of-a-node/.local/state/baton/v1")


def test_new_code_does_not_join_a_cluster_whose_deployment_has_no_version(config):
    deployment = prepare(config)
    del vars(deployment)["format_version"]
    with pytest.raises(StartupError, match="second cluster"):
        pickle.loads(pickle.dumps(deployment)).enter()


def large_model(tiny_folder, folder, num_layers):
    """Its layers are Qwen3-32B's, of 0.975 GB each."""
    shutil.copytree(tiny_folder, folder)
    sizes = {"hidden_size": 5120, "intermediate_size": 25600, "num_attention_heads": 64, "num_key_value_heads": 8}
    transformers.Qwen3Config(num_hidden_layers=num_layers, max_position_embeddings=40960, **sizes).save_pretrained(
        folder
    )
    return str(folder)


@pytest.mark.parametrize(
    ("num_layers", "num_gpus", "degree", "is_split"),
    [(16, 1, 1, True), (64, 1, 1, False), (64, 2, 1, True), (64, 8, 8, False), (64, 8, 4, True)],
)
def test_without_counts_it_runs_unsplit_where_two_copies_do_not_fit(
    config, tiny_folder, tmp_path, monkeypatch, num_layers, num_gpus, degree, is_split
):
    fake_gpus(monkeypatch, count=num_gpus)
    engine = EngineConfig(load_format="dummy", tensor_parallel_size=degree)
    config = replace(config, model=large_model(tiny_folder, tmp_path / "model", num_layers), engine=engine)
    deployment = prepare(config, on_this_machine=True)
    summary = Summary((RouterEndpoint("router-0", 1, "127.0.0.1:1", "127.0.0.1:2"),), [], 8192)
    assert deployment.config.context == int(is_split)
    assert ("It runs unsplit" in banner(deployment, summary, asked=config)) != is_split


def test_counts_that_do_not_fit_are_refused(config, tiny_folder, tmp_path, monkeypatch):
    fake_gpus(monkeypatch)
    config = replace(config, model=large_model(tiny_folder, tmp_path / "model", 64), counts_were_given=True)
    with pytest.raises(StartupError, match="--context 0"):
        prepare(config, on_this_machine=True)
    fake_gpus(monkeypatch, count=8)
    with pytest.raises(StartupError, match="need 16 GPUs, and this machine has 8"):
        prepare(replace(config, engine=EngineConfig(tensor_parallel_size=8)), on_this_machine=True)
    with pytest.raises(StartupError, match="need 12 GPUs, and this machine has 8"):
        engine = EngineConfig(tensor_parallel_size=2, pipeline_parallel_size=3)
        prepare(replace(config, engine=engine), on_this_machine=True)


def test_cpu_roles_of_unlike_layouts_need_a_copy_of_the_weights_each(config, tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(resources, "memory", lambda: resources.Memory(10 * 10**9, 10 * 10**9))  # a copy has 5.7 GB
    engine = EngineConfig(device="cpu", load_format="dummy", pipeline_parallel_size=2)
    model = large_model(tiny_folder, tmp_path / "model", 4)
    config = replace(config, model=model, engine=engine, counts_were_given=True)
    prepare(config, on_this_machine=True)
    with pytest.raises(StartupError, match="need two copies"):
        prepare(replace(config, context_engine=replace(engine, pipeline_parallel_size=1)), on_this_machine=True)
