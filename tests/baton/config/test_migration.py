"""Config files that earlier releases took."""

import pytest

from baton.config import AccessConfig, ClusterConfig, EngineConfig, IntakeConfig
from baton.config.files.reading import load_config
from baton.errors import StartupError
from baton.trtllm.arguments import llm_arguments

# Every option of the first release with its default, as a careful operator would have spelled them out.
FIRST_RELEASE = """\
model: org/model
name: baton
context: 1
generation: 1
routers: 1
host: 127.0.0.1
port: 8000
grpc_port: 8001
routing: kv_cache_aware
served_model_name: null
chat_template: null
generation_config: none
sampling_profiles: null
api_key: null
admin_key: null
cluster_tls: false
device: auto
tensor_parallel_size: 1
free_gpu_memory_fraction: 0.9
load_format: safetensors
quantization: none
compute_dtype: auto
squeeze_weights: true
kv_dtype: float16
block_size: 16
kv_blocks: null
kv_memory_fraction: 0.25
max_model_len: null
max_num_tokens: null
max_batch_size: 1024
enable_prefix_caching: true
kv_transport: auto
threads: null
speculation: none
draft_model: null
max_draft_len: 7
draft_acceptance: exact
"""
PROFILES = "sampling_profiles: {training: {temperature: 1.0, top_p: 1.0, top_k: null, stop_token_ids: null}}\n"


@pytest.fixture
def load(tmp_path):
    def load(text, **flags):
        (tmp_path / "old.yaml").write_text(text)
        return load_config(tmp_path / "old.yaml", flags)

    return load


def test_the_first_releases_defaults_keep_their_meaning(load):
    assert load(FIRST_RELEASE) == ClusterConfig(
        "org/model",
        engine=EngineConfig(speculation="none"),
        intake=IntakeConfig(generation_config="none"),
        access=AccessConfig(cluster_tls=False),
    )


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        (FIRST_RELEASE + "backend: tensorrt_llm", {}),
        (FIRST_RELEASE, {"backend": "tensorrt_llm"}),
        ("backend: tensorrt_llm\nspeculation: none\ncontext_servers: {max_draft_len: 7}", {}),
    ],
)
def test_tensorrt_llm_is_not_asked_for_the_earlier_defaults(load, text, flags):
    config = load(text, **flags)
    assert config.engine_of("context") == config.engine == EngineConfig(backend="tensorrt_llm")
    llm_arguments(config.engine, "generation")


def test_an_earlier_default_counts_where_it_has_an_effect(load):
    assert load(FIRST_RELEASE, speculation="ngram").engine == EngineConfig(speculation="ngram", max_draft_len=7)
    assert load("max_draft_len: 7", speculation="none").engine == EngineConfig(speculation="none")
    config = load("max_draft_len: 7\ncontext_servers: {speculation: none}")
    assert (config.context_engine, config.engine) == (EngineConfig(speculation="none"), EngineConfig(max_draft_len=7))


@pytest.mark.parametrize("key", ["stream_tool_calls: true", "Stream-Tool-Calls: false"])
@pytest.mark.parametrize("backend", ["native", "tensorrt_llm"])
def test_a_deleted_option_is_left_out_with_a_note(load, caplog, key, backend):
    assert load(f"backend: {backend}\n{key}") == ClusterConfig(engine=EngineConfig(backend=backend))
    assert "tool calls always stream" in caplog.text


def test_one_key_one_name_and_profiles_load_as_before(load):
    for more in "", "generation_config: none":
        config = load(f"api_key: secret\nserved_model_name: mine\n{PROFILES}{more}")
        assert (config.access.api_key, config.intake.served_model_name) == (("secret",), ("mine",))
        assert list(config.intake.sampling_profiles) == ["training"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("version: 2\nstream_tool_calls: true", "line 2: stream_tool_calls is not a key"),
        ("version: 2\nspeculation: none\nmax_draft_len: 7", "line 3: max_draft_len has no effect"),
        ("version: 1\nspeculation: none\nmax_draft_len: 8", "line 3: max_draft_len has no effect"),
        ("version: 3\nnew_option: 1", "line 1: version is 3, and this release of Baton reads versions 1 to 2$"),
    ],
)
def test_nothing_else_is_forgiven(load, text, message):
    with pytest.raises(StartupError, match=message):
        load(text)


def test_the_engine_knows_no_earlier_default():
    with pytest.raises(StartupError, match="--max-draft-len has no effect"):
        EngineConfig(speculation="none", max_draft_len=7)
