import re
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton.config import AccessConfig, ClusterConfig, EngineConfig, IntakeConfig, RouterConfig, keys
from baton.config.files.reading import load_config
from baton.errors import StartupError

DISAGGREGATED = """\
hostname: localhost
port: 9000
model: org/model
served_model_name: modèle  # for the café
backend: pytorch
free_gpu_memory_fraction: 0.25
disable_overlap_scheduler: True
conditional_disagg_config:
  max_local_prefill_length: 100
context_servers:
  num_instances: 2
  router:
    type: round_robin
  max_num_tokens: 3000
  max_seq_len: 4096
  pipeline_parallel_size: 1
  kv_cache_config:
    free_gpu_memory_fraction: 0.2
    tokens_per_block: 32
    enable_block_reuse: False
  cache_transceiver_config:
    backend: DEFAULT
  urls:
    - localhost:8001
    - localhost:8002
generation_servers:
  num_instances: 1
  tensor_parallel_size: 2
  max_seq_len: 4096
  scheduler_config:
    capacity_scheduler_policy: MAX_UTILIZATION
  kv_cache_config:
    tokens_per_block: 32
"""
BOTH = EngineConfig(free_gpu_memory_fraction=0.25, max_model_len=4096, block_size=32, async_scheduling=False)
EXPECTED = ClusterConfig(
    model="org/model",
    context=2,
    context_urls=("localhost:8001", "localhost:8002"),
    engine=replace(BOTH, tensor_parallel_size=2),
    context_engine=replace(BOTH, free_gpu_memory_fraction=0.2, max_num_tokens=3000, enable_prefix_caching=False),
    intake=IntakeConfig(served_model_name="modèle"),
    router=RouterConfig(
        host="localhost",
        port=9000,
        grpc_port=0,
        context_routing="round_robin",
        max_local_prefill_length=100,
        capacity_scheduler_policy="max_utilization",
    ),
)


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    def load(content, **flags):
        load.path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_config(load.path, flags)

    load.path = tmp_path_factory.mktemp("configs") / "cluster.yaml"
    return load


SAVED_AS = {
    "clean": lambda text: text,
    "a byte-order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "Windows line ends": lambda text: text.replace("\n", "\r\n"),
    "blank lines and trailing spaces": lambda text: "---\n\n" + text.replace("\n", "  \n\n"),
    "quoted numbers and booleans": lambda text: re.sub(r": ([\d.]+|True|False)\n", r': "\1"\n', text),
    "yes and no": lambda text: text.replace("True", "yes").replace("False", "'NO'"),
    "other spellings of numbers": lambda text: text.replace("0.25", "25e-2").replace("9000", "09000.0"),
    "capitals and dashes": lambda text: re.sub(r"(\w+):\s", lambda key: key[0].title().replace("_", "-"), text),
}


@pytest.mark.parametrize("how", SAVED_AS)
def test_a_disaggregated_file_loads_however_it_was_saved(load, how):
    assert load(SAVED_AS[how](DISAGGREGATED)) == EXPECTED


def test_flags_override_the_file_for_both_roles(load):
    config = load(DISAGGREGATED, model="other", context=1, max_num_tokens=7, kv_blocks=9, routing="load_balancing")
    assert (config.model, config.context, config.context_urls) == ("other", 1, ("localhost:8001",))
    for role in "context", "generation":
        engine = config.engine_of(role)
        assert (engine.max_num_tokens, engine.kv_blocks, config.router.routing_of(role)) == (7, 9, "load_balancing")
    assert load(DISAGGREGATED, grpc_port=9001).router.grpc_port == 9001


def test_what_is_left_out_has_its_default(load):
    assert load_config(None, {}) == load("# nothing\ncontext_servers:\n") == ClusterConfig()
    assert load_config(None, {"port": 1, "threads": 2}) == load("port: 1\nthreads: 2\nkv_blocks: null")


def test_every_option_is_a_key_and_no_two_share_a_name(load):
    sections = [ClusterConfig, *keys.SECTIONS.values()]
    defaults = [(name, getattr(section, name)) for section in sections for name in keys.options_of(section)]
    spelled = {None: "null", (): "[]"}
    assert load("".join(f"{name}: {spelled.get(value, value)}\n" for name, value in defaults)) == ClusterConfig()


def test_text_stays_as_it_was_typed(load):
    config = load("api_key: 007\nadmin_key: no\nserved_model_name: 1.10\nname: 2026-12-25")
    assert config.access == AccessConfig(api_key="007", admin_key="no")
    assert (config.intake.served_model_name, config.name) == (("1.10",), "2026-12-25")


def test_paths_are_relative_to_the_file(load):
    (folder := load.path.parent / "poids é").mkdir()
    config = load("model: poids é\nssl_certfile: tls/cert.pem\nssl_keyfile: ~/key.pem")
    assert (config.model, config.access.ssl_certfile) == (str(folder), load.path.parent / "tls/cert.pem")
    assert config.access.ssl_keyfile == Path.home() / "key.pem"
    assert load("chat_template: chat.jinja\ngeneration_config: Auto").intake == IntakeConfig(
        chat_template=load.path.parent / "chat.jinja", generation_config="auto"
    )
    assert load("generation_config: my.json").intake.generation_config == str(load.path.parent / "my.json")


def test_anchors_merge_and_a_group_keeps_its_own_keys(load):
    config = load("context_servers: &all\n  threads: 2\n  kv_blocks: 5\ngeneration_servers:\n  threads: 3\n  <<: *all")
    assert config.engine_of("context") == EngineConfig(threads=2, kv_blocks=5)
    assert config.engine_of("generation") == EngineConfig(threads=3, kv_blocks=5)


def test_each_role_has_its_own_stages(load):
    config = load("context_servers: {pipeline_parallel_size: 4}\ngeneration_servers: {tensor_parallel_size: 2}")
    engines = map(config.engine_of, ("context", "generation"))
    assert [(each.tensor_parallel_size, each.pipeline_parallel_size) for each in engines] == [(1, 4), (2, 1)]


def test_an_unsplit_cluster_needs_no_context_settings(load):
    config = load("context_servers: {num_instances: 0}\ngeneration_servers: {block_size: 32, urls: [a:1, b:1]}")
    assert (config.context, config.generation, config.engine_of("context").block_size) == (0, 2, 32)


def test_tensorrt_llm_gets_the_arguments_that_baton_has_no_option_for(load):
    more = "    enable_partial_reuse: true\n  moe_tensor_parallel_size: 2\n  backend_args: {kv_cache_config: {a: 1}}\n"
    config = load(DISAGGREGATED + more + "cuda_graph_config: null\n", backend="tensorrt_llm")
    both = {"disable_overlap_scheduler": True, "cuda_graph_config": None}
    assert config.engine_of("context") == replace(
        EXPECTED.context_engine,
        async_scheduling=None,
        backend="tensorrt_llm",
        backend_args=both | {"cache_transceiver_config": {"backend": "DEFAULT"}},
    )
    own = {"kv_cache_config": {"enable_partial_reuse": True, "a": 1}, "moe_tensor_parallel_size": 2}
    assert config.engine_of("generation").backend_args == both | own


def test_speculation_is_batons_own_unless_tensorrt_llm_computes(load):
    text = "speculative_config: {decoding_type: NGram, max_draft_len: 3}\n"
    assert load(text).engine == EngineConfig(speculation="ngram", max_draft_len=3)
    passed = {"speculative_config": {"decoding_type": "NGram", "max_draft_len": 3}}
    assert load(text + "backend: tensorrt_llm").engine == EngineConfig(backend="tensorrt_llm", backend_args=passed)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("port: 1\nhostnme: a", "line 2: hostnme is not a key of Baton's; the nearest is hostname"),
        ("contxt_servers: {}\nmodle: a", "the nearest is context_servers; line 2: modle is not"),
        ("context_servers:\n  router:\n    typ: a", "line 3: context_servers.router.typ is not a key"),
        ("tokens_per_block: 32", "the nearest is kv_cache_config.tokens_per_block"),
        ("backend: tensorrt_llm\nmax_bacth_size: 1", "the nearest is max_batch_size"),
        ("backend: tensorrt_llm\nschedule_style: a", "line 2: schedule_style is not a key"),
        ("context_servers:\n  port: 1", "line 2: context_servers.port is for the whole cluster"),
        ("context_parallel_size: 2", "context_parallel_size can only be 1 without --backend tensorrt_llm"),
        ("port: 1\n\nPort: 2", "line 3: Port is already set on line 1"),
        ("backend_args: {a: {b: 1,\n  b: 2}}", "line 2: b is already set on line 1"),
        ("host: a\nhostname: b", "line 2: hostname disagrees with host on line 1"),
        ("context: 1\ncontext_servers: {num_instances: 2}", "num_instances disagrees with context on line 1"),
        ("max_batch_size: 1\ncontext_servers:\n  max_batch_size: 2", "disagrees with max_batch_size on line 1"),
        ("context_servers: {model: a}\ngeneration_servers: {model: b}", "disagrees with context_servers.model"),
        ("backend: tensorrt_llm\nseed: 1\ncontext_servers: {seed: 2}", "line 3: context_servers.seed disagrees"),
        ("context_servers: {block_size: 32}", "context_servers.block_size must be the same for both roles"),
        ("kv_cache_config:\n  tokens_per_block: 5", "line 2: kv_cache_config.tokens_per_block must be a positive"),
        ("generation_servers:\n  num_instances: 0", "line 2: generation_servers.num_instances must be at least 1"),
        ("context_servers:\n  num_instances: 2\n  urls: a:1", "line 3: context_servers.urls lists 1 addresses"),
        ("router: {type: random}", "router.type must be one of round_robin"),
        ("kv_blocks: 4\nkv_memory_fraction: 0.5", "line 2: kv_memory_fraction has no effect with kv_blocks"),
        ("context_servers:\n\tnum_instances: 1", "line 2: this has a tab"),
        ("context_servers:\n\xa0\xa0num_instances: 1", "line 2: this has a no-break space"),
        ("port: 1\nmodel:\xa0a\nthreads: 1", "line 2: this has a no-break space"),
        ("", "the file is empty"),
        ("port: 1\nname: café".encode("cp1252") + b"\n", "line 2: this is not UTF-8"),
        ("port: 1".encode("utf-16-le"), "save it as UTF-8"),
        ("model: “org/model”", "model has curly quotes"),
        ('model: "C:\\models"', "use single quotes"),
        ("port: 1\nmodel:a\nthreads: 1", "line 2: this is not YAML: check the indentation"),
        ("port:1", "with a space after each colon"),
        ("port: 1\nmodel: 'a\nthreads: 1\n", "line 2: this is not YAML: while scanning a quoted scalar"),
        ("port: 1\n---\nport: 2", "line 2: this is not YAML: expected a single document"),
        ("port: 8,000", "port must be a whole number, in digits alone, not '8,000'"),
        ("port: 8.000", "port must be a whole number"),
        ("port: true", "port must be a whole number"),
        ("kv_memory_fraction: 0,5", "must be a number such as 0.5, not '0,5'"),
        ("squeeze_weights: maybe", "must be true or false"),
        ("port: [1, 2]", "port takes one value"),
        ("api_key: #secret", "api_key has no value"),
        ("api_key: !secret", "put the value in quotes"),
        ("api_key: *secret", "starts with * needs quotes"),
        ("api_key: secret é", "line 1: api_key must be printable ASCII"),
    ],
)
def test_a_mistake_is_named_in_one_line(load, content, message):
    with pytest.raises(StartupError) as raised:
        load(content)
    text = str(raised.value).removeprefix(f"{load.path}, ")
    assert message in text
    assert text.startswith("line ") and "\n" not in text and "secret" not in text


def test_a_bad_flag_and_a_missing_file_are_named(load, tmp_path):
    with pytest.raises(StartupError, match=r"^--block-size must be"):
        load("block_size: 32", block_size=5)
    with pytest.raises(StartupError, match=r"cannot read .*absent\.yaml: No such file"):
        load_config(tmp_path / "absent.yaml", {})


_EDITS = [*"\t\n :-[]{}&*!|>'\"#%?,=", "<<: ", "&a ", "*a", "null", "!!int ", "!!set ", "2026-13-45", "nan", "\0"]


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, len(DISAGGREGATED)), st.sampled_from(_EDITS)), max_size=3), st.booleans())
def test_a_damaged_file_loads_or_is_refused_but_never_crashes(load, edits, passing_on):
    text = DISAGGREGATED
    for at, edit in edits:
        text = text[:at] + edit + text[at:]
    try:
        load(text, backend="tensorrt_llm" if passing_on else "native")
    except StartupError as error:
        assert "\n" not in str(error)
