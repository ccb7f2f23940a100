"""From a model and options to a running `LLM`."""

import itertools
import json
import shutil
import sys

import pytest

from baton import InvalidRequestError
from baton.config import EngineConfig
from baton.config.files.reading import load_config
from baton.errors import StartupError
from baton.trtllm import processes
from baton.trtllm.loading import check_update, describe, load_backend, size_pool
from tests.support.clusters import wait_for
from tests.support.models import END_ID, MAX_POSITIONS, OTHER_END_ID, VOCAB_SIZE, byte_level_tokenizer
from tests.trtllm.support import CONFIG, on_standin


def config(**options):
    return EngineConfig(backend="tensorrt_llm", **options)


def test_options_and_backend_args_reach_the_llm_and_stopping_shuts_it_down(model, standin):
    options = {"tensor_parallel_size": 2, "max_batch_size": 7, "max_num_tokens": 99, "max_model_len": 300}
    options |= {"block_size": 64, "kv_blocks": 10, "enable_prefix_caching": False, "load_format": "dummy"}
    more = {
        "dtype": "bfloat16",
        "cuda_graph_config": None,
        "kv_cache_config": {"dtype": "fp8", "free_gpu_memory_fraction": 0.5},
        "cache_transceiver_config": {"backend": "UCX", "kv_transfer_timeout_ms": None},
    }
    with on_standin(model, backend_args=more, **options) as cluster:
        context, generation = (engine.args for engine in cluster.engines)
    assert (context.disable_overlap_scheduler, generation.disable_overlap_scheduler) == (True, False)
    for args in (context, generation):
        assert (args.tensor_parallel_size, args.max_batch_size, args.max_num_tokens) == (2, 7, 99)
        assert (args.max_seq_len, args.load_format, args.dtype) == (300, "dummy", "bfloat16")
        assert args.kv_cache_config == standin.params.KvCacheConfig(
            enable_block_reuse=False, max_tokens=640, free_gpu_memory_fraction=0.5, tokens_per_block=64, dtype="fp8"
        )
        transceiver = args.cache_transceiver_config
        assert (transceiver.backend, transceiver.kv_transfer_timeout_ms) == ("UCX", 60_000)
    assert not standin.llm.ENGINES


@pytest.mark.parametrize(
    ("options", "longest"),
    [({}, MAX_POSITIONS), ({"backend_args": {"max_seq_len": 100}}, 100), ({"kv_blocks": 4}, 64)],
    ids=str,
)
def test_the_router_learns_how_long_a_sequence_may_be(model, options, longest):
    assert size_pool(config(**options), model).max_model_len == longest


def test_the_config_for_two_gpus_reaches_the_llm(model, standin):
    cluster = load_config(CONFIG, {})
    assert (cluster.context, cluster.generation, cluster.engine.tensor_parallel_size) == (1, 1, 1)
    backend = load_backend("context", model, size_pool(cluster.engine_of("context"), model))
    args = standin.llm.ENGINES[-1].args
    backend.stop()
    assert (args.kv_cache_config.tokens_per_block, args.kv_cache_config.free_gpu_memory_fraction) == (32, 0.8)
    assert args.cache_transceiver_config.max_tokens_in_buffer == args.max_seq_len == 8192


def test_workers_that_share_a_gpu_divide_its_memory(model):
    assert size_pool(config(free_gpu_memory_fraction=0.8), model, None, 2).free_gpu_memory_fraction == 0.4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "cpu"}, "--device cannot be cpu"),
        ({"quantization": "int8"}, "--quantization has no effect .* quantized checkpoint"),
        ({"speculation": "ngram"}, "--speculation has no effect .* speculative_config"),
        ({"kv_dtype": "float32"}, "--kv-dtype has no effect"),
        ({"threads": 2}, "--threads has no effect"),
        ({"kv_blocks": 2, "max_model_len": 100}, "holds 32 tokens"),
        ({"max_batch_size": 4, "backend_args": {"max_batch_size": 8}}, "--max-batch-size conflicts with"),
        ({"backend_args": {"tensor_parallel_size": 2}}, "cannot set tensor_parallel_size"),
        ({"pipeline_parallel_size": 2}, "--pipeline-parallel-size is not implemented with --backend tensorrt_llm"),
        ({"backend_args": {"pipeline_parallel_size": 2}}, "cannot set pipeline_parallel_size"),
        ({"backend_args": {"kv_cache_config": 0.5}}, "needs keys and values under kv_cache_config"),
        ({"backend_args": {"max_seq_len": "long"}}, "max_seq_len"),
        ({"backend_args": {"max_batch": 8}}, "did not start: .*max_batch"),
        ({"backend_args": {"kv_cache_config": {"fraction": 1}}}, "did not start: .*fraction"),
    ],
    ids=str,
)
def test_an_option_that_would_be_ignored_is_refused_by_name(model, options, message):
    with pytest.raises(StartupError, match=message):
        load_backend("generation", model, size_pool(config(**options), model))


def test_without_the_package_the_error_says_how_to_install_it(model, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt_llm", None)
    with pytest.raises(StartupError, match=r"pip install '\.\[trtllm\]'"):
        size_pool(config(), model)


def test_a_weight_update_is_refused():
    with pytest.raises(InvalidRequestError, match="cannot update weights"):
        check_update()


@pytest.mark.parametrize(
    "written",
    [
        {"model_type": "qwen3_moe", "vocab_size": VOCAB_SIZE, "max_position_embeddings": 77},
        {"model_type": "gpt2", "vocab_size": VOCAB_SIZE, "n_positions": 77},
        {"model_type": "not_in_transformers", "text_config": {"vocab_size": VOCAB_SIZE, "max_position_embeddings": 77}},
    ],
    ids=lambda written: written["model_type"],
)
def test_any_architecture_is_described(tiny_folder, tmp_path, written):
    folder = shutil.copytree(tiny_folder, tmp_path / "model")
    (folder / "config.json").write_text(json.dumps(written))
    model = describe(str(folder))
    assert (model.architecture.vocab_size, model.architecture.max_positions) == (VOCAB_SIZE, 77)
    assert model.end_ids == {END_ID, OTHER_END_ID}


def test_a_folder_that_is_no_model_is_refused(tmp_path):
    with pytest.raises(StartupError, match=r"not a folder with a config\.json"):
        describe(str(tmp_path))
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(StartupError, match="vocab_size"):
        describe(str(tmp_path))
    (tmp_path / "config.json").write_text('{"model_type": "qwen2", "vocab_size": 9}')
    with pytest.raises(StartupError, match=r"tokenizer\.json"):
        describe(str(tmp_path))


def test_the_engine_gets_the_files_own_tokenizer_whatever_its_label(model, standin, tmp_path):
    folder = shutil.copytree(model.name, tmp_path / "model")
    labels = json.loads((folder / "tokenizer_config.json").read_text()) | {"tokenizer_class": "LlamaTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(labels))
    backend = load_backend("generation", describe(str(folder)), config())
    token_ids = backend._executor._llm.tokenizer.encode(" the fox", add_special_tokens=False)
    backend.stop()
    assert token_ids == byte_level_tokenizer().encode(" the fox").ids


def test_the_limit_is_what_the_engines_pool_holds(model, standin, monkeypatch):
    monkeypatch.setattr(standin.llm.HOST, "pool_tokens", 100)
    with on_standin(model, context=0) as cluster:
        assert cluster.client.model_info().max_model_len == 96
        assert cluster.client.generate([5] * 90, ignore_eos=True).usage.completion_tokens == 6


def test_it_reports_no_usage_starts_under_a_long_host_name_and_has_left_once_stopped(model, standin, monkeypatch):
    monkeypatch.delenv("TRTLLM_NO_USAGE_STATS", raising=False)
    monkeypatch.delenv("PMIX_HOSTNAME", raising=False)
    monkeypatch.setattr(standin.llm.HOST, "num_ranks", 2)
    backend = load_backend("generation", model, config())
    ranks = processes.ranks()
    backend.stop()
    assert (len(ranks), [each for each in ranks if each.is_running()], standin.llm.HOST.usage_reports) == (2, [], 0)


def test_a_start_that_makes_no_progress_ends_with_an_error_that_names_the_log(model, standin, monkeypatch):
    monkeypatch.setattr(standin.llm.HOST, "can_spawn", False)
    monkeypatch.setattr(processes, "TICK_S", 0.5)
    monkeypatch.setattr(processes, "STALLED_TICKS", 2)
    with pytest.raises(StartupError, match=r"did not start: it made no progress for 1 s; .* in its log, /"):
        load_backend("generation", model, config())


def test_reading_the_kernels_own_files_is_no_progress():
    before = processes._usage()
    with open("/dev/zero", "rb", buffering=0) as endless:
        for _ in range(2**14):
            endless.read(2**12)
    assert processes._usage().moved_bytes - before.moved_bytes < 2**25


def test_a_slow_start_that_computes_is_waited_for(monkeypatch):
    readings = itertools.count()
    monkeypatch.setattr(processes, "TICK_S", 0.001)
    monkeypatch.setattr(processes, "STALLED_TICKS", 2)
    monkeypatch.setattr(processes, "_usage", lambda: processes._Usage(next(readings), 0))
    assert processes.start_watched(lambda: wait_for(lambda: next(readings) > 50))[0]


@pytest.mark.parametrize(
    "options", [{"block_size": 48}, {"backend_args": {"kv_cache_config": {"tokens_per_block": 24}}}]
)
def test_blocks_must_be_a_power_of_two(model, options):
    with pytest.raises(StartupError, match="must be a power of two"):
        size_pool(config(**options), model)


@pytest.mark.parametrize("version", ["1.2.1", "1.3.0rc9", "1.3.0rc28"])
def test_a_release_before_the_pinned_one_is_refused(model, standin, monkeypatch, version):
    monkeypatch.setattr(standin, "__version__", version)
    with pytest.raises(StartupError, match=f"needs TensorRT-LLM 1.3.0rc29 or later, and {version} is installed"):
        load_backend("generation", model, config())
