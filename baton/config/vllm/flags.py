"""The flags of `vllm serve`, by what Baton does with them. docs/from-vllm.md has the same tables for users.

A flag that is in none of these tables is refused as unknown. So a flag is never ignored unless it is listed here.
"""

SHORT = {
    "-tp": "tensor_parallel_size",
    "-pp": "pipeline_parallel_size",
    "-dp": "data_parallel_size",
    "-dpl": "data_parallel_size_local",
    "-dcp": "decode_context_parallel_size",
    "-pcp": "prefill_context_parallel_size",
    "-ep": "enable_expert_parallel",
    "-q": "quantization",
    "-ac": "attention_config",
    "-cc": "compilation_config",
    "-sc": "speculative_config",
    "-asc": "api_server_count",
}

RENAMED = {
    "dtype": "compute_dtype",
    "kv_cache_dtype": "kv_dtype",
    "max_num_seqs": "max_batch_size",
    "max_num_batched_tokens": "max_num_tokens",
    "max_num_queued_reqs": "max_queued_requests",
    "num_gpu_blocks_override": "kv_blocks",
    "shutdown_timeout": "drain_timeout",
    "tensor_parallel": "tensor_parallel_size",  # vLLM takes a flag's beginning for the flag
    "pipeline_parallel": "pipeline_parallel_size",
}

# Values that mean one of Baton's, by the name of Baton's option.
RENAMED_VALUES = {
    ("compute_dtype", "half"): "float16",
    ("compute_dtype", "float"): "float32",
    ("generation_config", "vllm"): "none",
    ("kv_dtype", "auto"): "float16",
    ("kv_dtype", "fp8_e4m3"): "fp8",
    ("load_format", "auto"): "safetensors",
}

# These values of --load-format are other ways to read the same safetensors.
SAFETENSORS_LOADERS = ("hf", "fastsafetensors", "instanttensor", "runai_streamer")

# For each value of --quantization that Baton can serve, the formats in which the checkpoint may be stored.
STORED_FORMATS = {
    "fp8": ("fp8", "fbgemm_fp8"),
    "fbgemm_fp8": ("fbgemm_fp8",),
    "awq": ("awq",),
    "awq_marlin": ("awq",),
    "gptq": ("gptq",),
    "gptq_marlin": ("gptq",),
    "moe_wna16": ("awq", "gptq"),
    "compressed-tensors": ("compressed-tensors",),
    "mxfp4": ("mxfp4",),
    "modelopt": ("modelopt",),
    "modelopt_fp4": ("modelopt",),
    "modelopt_mixed": ("modelopt",),
}

# The `method` of --speculative-config, as a value of --speculation. Any method that ends in `_mtp` is `mtp` too.
SPECULATION_METHODS = {
    "ngram": "ngram",
    "ngram_gpu": "ngram",
    "suffix": "suffix",
    "draft_model": "draft",
    "eagle3": "eagle3",
    "mtp": "mtp",
}
# These keys of --speculative-config decide only how drafts are made, and drafts change no answer.
SPECULATION_HINTS = (
    "attention_backend",
    "disable_by_batch_size",
    "disable_padded_drafter_batch",
    "draft_sample_method",
    "draft_tensor_parallel_size",
    "enforce_eager",
    "max_model_len",
    "moe_backend",
    "prompt_lookup_max",
    "prompt_lookup_min",
    "suffix_decoding_max_cached_requests",
    "suffix_decoding_max_spec_factor",
    "suffix_decoding_max_tree_depth",
    "suffix_decoding_min_token_prob",
)
SPECULATION_SHORTHANDS = {"spec_method": "method", "spec_model": "model", "spec_tokens": "num_speculative_tokens"}

ALWAYS_SO = "Baton works that way already"
_BY_TEMPLATE = "the chat template decides how a reply is read"
_NO_REMOTE_CODE = "Baton runs no code from a model's folder"
_OWN_KERNELS = "Baton chooses its own kernels and CUDA graphs"
_OWN_SCHEDULER = "Baton's scheduler and caches tune themselves"
_OWN_RANKS = "Baton starts its own ranks, and divides the experts among those of --tensor-parallel-size"
_OWN_LOADER = "Baton has its own way to load weights"
_OWN_LOGS = "Baton has its own log and metrics; see --log-level"
_OWN_ENCODER = "Baton has its own way to prepare, encode and cache images; see --encoder-cache-gb"


def _because(reason: str, names: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), reason)


# A flag that needs nothing is noted with this reason. These take no value, and each also has a `--no-` form.
NOTED_SWITCHES = {
    **_because(
        ALWAYS_SO,
        """enable_auto_tool_choice enable_chunked_prefill enable_prompt_tokens_details enable_request_id_headers
        enable_sleep_mode disable_log_requests""",
    ),
    "enable_reasoning": _BY_TEMPLATE,
    "trust_remote_code": _NO_REMOTE_CODE,
    **_because(
        _OWN_KERNELS,
        """enforce_eager disable_cascade_attn disable_custom_all_reduce enable_flashinfer_autotune
        enable_cumem_allocator specialize_active_lora""",
    ),
    **_because(
        _OWN_SCHEDULER,
        """disable_hybrid_kv_cache_manager scheduler_reserve_full_isl use_v2_block_manager disable_async_output_proc
        disable_frontend_multiprocessing""",
    ),
    **_because(
        _OWN_RANKS,
        "enable_expert_parallel enable_eplb enable_ep_weight_filter enable_dbo fully_sharded_loras numa_bind",
    ),
    "use_tqdm_on_load": _OWN_LOADER,
    **_because(
        _OWN_LOGS,
        """disable_log_stats disable_uvicorn_access_log aggregate_engine_logging enable_server_load_tracking
        enable_mfu_metrics kv_cache_metrics cudagraph_metrics log_error_stack enable_log_outputs enable_log_deltas""",
    ),
    **_because(_OWN_ENCODER, "skip_mm_profiling disable_chunked_mm_input disable_mm_preprocessor_cache"),
}
# Baton cannot do the opposite of these, and a client could tell.
NOT_TO_BE_NEGATED = ("enable_auto_tool_choice",)

# These are noted too, whatever their value.
NOTED = {
    **_because(_BY_TEMPLATE, "tool_call_parser reasoning_parser"),
    "code_revision": _NO_REMOTE_CODE,
    **_because(
        _OWN_KERNELS,
        """attention_backend attention_config compilation_config kernel_config optimization_level performance_mode
        cudagraph_capture_sizes cuda_graph_sizes max_cudagraph_capture_size max_seq_len_to_capture moe_backend
        linear_backend mamba_backend mamba_ssu_algorithm gdn_prefill_backend""",
    ),
    **_because(
        _OWN_SCHEDULER,
        """stream_interval long_prefill_token_threshold max_num_partial_prefills max_long_partial_prefills
        num_scheduler_steps prefix_caching_hash_algo mamba_cache_mode mamba_block_size""",
    ),
    "swap_space": "Baton swaps nothing out; --kv-offloading-size keeps blocks in host memory",
    "max_cpu_loras": "--max-loras counts all the adapters that are loaded",
    "api_server_count": "--routers sets the number of front doors",
    **_because(_OWN_RANKS, "all2all_backend dcp_comm_backend eplb_config expert_placement_strategy"),
    **_because(_OWN_LOADER, "safetensors_load_strategy max_parallel_loading_workers model_loader_extra_config"),
    **_because(_OWN_LOGS, "uvicorn_log_level max_log_len disable_access_log_for_endpoints collect_detailed_traces"),
    **_because(
        _OWN_ENCODER,
        "mm_encoder_tp_mode mm_encoder_attn_backend mm_processor_cache_gb mm_processor_cache_type",
    ),
}
TAKE_SEVERAL = ("cudagraph_capture_sizes", "cuda_graph_sizes", "collect_detailed_traces")

# These are noted with one of the values that say what Baton does anyway. With any other, `ADVICE` applies.
HARMLESS_VALUES = {
    "decode_context_parallel_size": ("1",),
    "prefill_context_parallel_size": ("1",),
    "nnodes": ("1",),
    "node_rank": ("0",),
    "cpu_offload_gb": ("0", "0.0"),
    "distributed_executor_backend": ("mp", "ray", "uni"),
    "data_parallel_backend": ("mp", "ray"),
    "kv_offloading_backend": ("native",),
    "ssl_cert_reqs": ("0",),
    "tokenizer_mode": ("auto", "hf", "slow"),
    "config_format": ("auto", "hf"),
    "model_impl": ("auto", "vllm"),
    "runner": ("auto", "generate"),
    "task": ("auto", "generate"),
    "convert": ("auto", "none"),
    "chat_template_content_format": ("auto", "string"),
    "response_role": ("assistant",),
    "scheduling_policy": ("fcfs", "priority"),
    "logprobs_mode": ("raw_logprobs",),
    "mamba_cache_dtype": ("auto", "float32"),
    "mamba_ssm_cache_dtype": ("auto", "float32"),
    "lora_dtype": ("auto",),
}

# What to do without a flag that Baton refuses.
ADVICE = {
    **_because("use --tensor-parallel-size", "decode_context_parallel_size prefill_context_parallel_size"),
    **_because(
        "use `baton up` for several nodes",
        """nnodes node_rank master_addr master_port headless distributed_executor_backend data_parallel_address
        data_parallel_rpc_port data_parallel_rank data_parallel_start_rank data_parallel_size_local
        data_parallel_backend data_parallel_hybrid_lb data_parallel_external_lb""",
    ),
    "kv_transfer_config": "use --context and --generation to split prompts from generation, or --kv-offloading-size",
    "kv_cache_memory_bytes": "use --kv-blocks",
    "cpu_offload_gb": "raise --tensor-parallel-size or --pipeline-parallel-size, or serve a quantized checkpoint",
    **_because("serve a folder whose config.json has the change", "hf_overrides rope_scaling rope_theta"),
    "override_generation_config": "put the settings in a file, and name it in --generation-config",
    "seed": "give each request its own seed",
    "logprobs_mode": "give each request its own logprobs_mode",
    "return_tokens_as_token_ids": "set it in each request",
    "enable_force_include_usage": "set stream_options.include_usage in each request",
    "disable_sliding_window": "Baton attends as the model's config says",
    "calculate_kv_scales": "serve a checkpoint that has KV scales",
    "trust_request_chat_template": "use --chat-template",
    "exclude_tools_when_tool_choice_none": "leave the tools out of such a request",
    **_because(
        "a prompt is text or token ids, and Baton needs the tokenizer", "enable_prompt_embeds skip_tokenizer_init"
    ),
    **_because("put the tokenizer's files in the model's folder", "tokenizer tokenizer_revision"),
    **_because("Baton reads config.json, tokenizer.json and a Jinja chat template", "tokenizer_mode config_format"),
    "download_dir": "set HF_HOME",
    "hf_token": "set HF_TOKEN",
    **_because(
        "Baton loads no plugins",
        """logits_processors tool_parser_plugin reasoning_parser_plugin io_processor_plugin middleware worker_cls
        worker_extension_cls scheduler_cls""",
    ),
    "tool_server": "let the client run the tools",
    **_because("Baton only generates text", "omni runner task convert pooler_config diffusion_config"),
    "media_io_kwargs": "Baton reads every image in one way, and takes no audio or video",
    "video_pruning_rate": "Baton takes no video",
    "allowed_local_media_path": "Baton reads no file for a client, so send a data URL",
    **_because("Baton keeps recurrent state in float32", "mamba_cache_dtype mamba_ssm_cache_dtype"),
    **_because("put a proxy in front of Baton", "ssl_ca_certs ssl_cert_reqs ssl_ciphers root_path uds"),
}
