"""The keys of a config file: Baton's options by name, and what TensorRT-LLM's disaggregated YAML calls them."""

from dataclasses import fields, is_dataclass
from typing import Any, get_type_hints

from baton.config.cluster import ClusterConfig, Role
from baton.config.files.document import Entry

SECTIONS: dict[str, Any] = {name: kind for name, kind in get_type_hints(ClusterConfig).items() if is_dataclass(kind)}


def options_of(section: Any) -> dict[str, Any]:
    """Each option's type, by name."""
    kinds = get_type_hints(section)
    return {each.name: kinds[each.name] for each in fields(section) if "help" in each.metadata}


OPTIONS = {name: kind for each in (ClusterConfig, *SECTIONS.values()) for name, kind in options_of(each).items()}
ENGINE_OPTIONS = options_of(SECTIONS["engine"]).keys()

# Text options that name a file, unless they are one of these words.
FILE_OR_WORD = {"generation_config": ("none", "auto")}

GROUPS: dict[str, Role] = {"context_servers": "context", "generation_servers": "generation"}

# In a group, these are that role's. At the top, they are both roles'.
OF_ROLE = {"num_instances": "{role}", "urls": "{role}_urls", "router.type": "{role}_routing"}
# The cluster has one of each, but TensorRT-LLM's files may repeat it in a group.
SHARED = "model", "served_model_name", "capacity_scheduler_policy"

RENAMED = {
    **{f"autoscaling.{name}": name for name in options_of(SECTIONS["autoscaling"])},
    "otlp_config.otlp_traces_endpoint": "otlp_traces_endpoint",
    "hostname": "host",
    "conditional_disagg_config.max_local_prefill_length": "max_local_prefill_length",
    "scheduler_config.capacity_scheduler_policy": "capacity_scheduler_policy",
    "max_seq_len": "max_model_len",
    "kv_cache_config.free_gpu_memory_fraction": "free_gpu_memory_fraction",
    "kv_cache_config.tokens_per_block": "block_size",
    "kv_cache_config.enable_block_reuse": "enable_prefix_caching",
}
RENAMED_VALUES = {
    ("backend", "pytorch"): "native",
    ("speculation", "drafttarget"): "draft",
    ("speculation", "eagle"): "eagle3",
    ("speculation", "sa"): "suffix",
}

# The next three hold for Baton's own engine. With --backend tensorrt_llm, these keys go to it as they are.
NATIVE_RENAMED = {
    "speculative_config.decoding_type": "speculation",
    "speculative_config.max_draft_len": "max_draft_len",
    "speculative_config.num_nextn_predict_layers": "max_draft_len",
    "speculative_config.speculative_model": "draft_model",
    "speculative_config.speculative_model_dir": "draft_model",
}
# Each turns an option off if it is true, and else leaves it alone.
NATIVE_DISABLING = {"disable_overlap_scheduler": "async_scheduling"}
# Each is accepted with the one value that says what the engine does anyway.
NATIVE_FIXED: dict[str, bool | int | str] = {
    "context_parallel_size": 1,
    "enable_attention_dp": False,
    "enable_autotuner": False,
    "print_iter_log": False,
    "cache_transceiver_config.backend": "DEFAULT",
    "cache_transceiver_config.enable_cache_transceiver": True,
    "kv_cache_config.dtype": "auto",
    "kv_cache_config.enable_partial_reuse": False,
    "speculative_config.eagle3_one_model": True,
    "speculative_config.use_relaxed_acceptance_for_thinking": False,
}

# These belong to TensorRT-LLM's own router, which Baton replaces. No engine would take them.
NOT_FOR_ENGINES = {
    "allow_request_chat_template",
    "conditional_disagg_config",
    "disagg_cluster",
    "disagg_coordinator_url",
    "gen_strip_message_history",
    "gen_tokids_ctxbytes",
    "node_id",
    "num_workers",
    "otlp_config",
    "perf_metrics_output_dir",
    "router",
    "schedule_style",
    *GROUPS,
}

KNOWN = [*OPTIONS, *GROUPS, *OF_ROLE, *RENAMED, *NATIVE_RENAMED, *NATIVE_DISABLING, *NATIVE_FIXED]
PARENTS = {key.partition(".")[0] for key in KNOWN if "." in key}


def is_in_group(entry: Entry) -> bool:
    return len(entry.keys) > 1 and entry.names[0] in GROUPS
