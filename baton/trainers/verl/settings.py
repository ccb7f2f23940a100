"""What verl's rollout options mean to Baton. An option that could change an answer is honoured, or refused by name."""

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

from baton.client import DEFAULT_ADDRESS
from baton.errors import ContextLengthError, InvalidRequestError
from baton.outputs import ModelInfo
from baton.params import SamplingParams

# Every option of verl's `RolloutConfig` that none of these three sets names must keep its default.
READ_HERE = frozenset(
    {
        *("temperature", "top_k", "top_p", "ignore_eos", "seed", "logprobs_mode", "enable_rollout_routing_replay"),
        *("prompt_length", "response_length", "max_model_len", "dtype", "load_format"),
        *("free_cache_engine", "enable_sleep_mode", "engine_kwargs", "checkpoint_engine", "val_kwargs", "mtp", "qat"),
    }
)
# verl acts on these itself, whichever backend it has.
READ_BY_VERL = frozenset(
    {
        *("_target_", "name", "mode", "n", "calculate_log_probs", "agent", "multi_turn", "trace", "custom"),
        *("log_prob_micro_batch_size", "log_prob_micro_batch_size_per_gpu", "log_prob_use_dynamic_bsz"),
        *("log_prob_max_token_len_per_gpu", "layered_summon", "checkpoint_manager_class", "router_config_path"),
        *("prometheus", "disable_log_stats", "moe_load_balance_metrics_interval", "disaggregation"),
    }
)
# These say how a server is laid out, tuned or watched. The cluster has its own flags for that, and gives the same
# answers under all of them.
CHANGE_NO_ANSWER = frozenset(
    {
        *("nnodes", "n_gpus_per_node", "tensor_model_parallel_size", "pipeline_model_parallel_size"),
        *("data_parallel_size", "expert_parallel_size", "moe_tensor_parallel_size"),
        *("gpu_memory_utilization", "standalone_gpu_memory_utilization", "multi_stage_wake_up"),
        *("max_num_batched_tokens", "max_num_seqs", "scheduling_policy", "enforce_eager", "cudagraph_capture_sizes"),
        *("enable_chunked_prefill", "enable_prefix_caching", "full_determinism", "skip_tokenizer_init"),
        *("server", "sglang_engine_mode", "profiler"),
    }
)
_ADVICE = {
    "do_sample": "set temperature=0",
    "repetition_penalty": "verl's agent loops send 1 whatever it is",
}
_LOGPROBS_MODES: dict[str, Literal["raw", "processed"]] = {"raw_logprobs": "raw", "processed_logprobs": "processed"}
_CONNECTION_OPTIONS = frozenset({"address", "tls_ca"})
# An agent loop may send these keys of vLLM's, which have the same name and meaning in Baton.
_SAMPLING_KEYS = frozenset(
    {
        *("temperature", "top_k", "top_p", "min_p", "seed", "logit_bias", "allowed_token_ids"),
        *("repetition_penalty", "presence_penalty", "frequency_penalty"),
        *("max_tokens", "min_tokens", "ignore_eos", "stop", "stop_token_ids"),
    }
)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """All that Baton takes from verl's rollout config."""

    address: str
    tls_ca: str | None
    defaults: SamplingParams  # they fill in what a request leaves open
    logprobs_mode: Literal["raw", "processed"]
    seed: int
    dtype: str
    response_length: int
    max_length: int  # it limits a prompt and its response together
    max_model_len: int | None
    sleeps: bool

    @classmethod
    def read(cls, config: Any) -> Self:
        """Read an instance of verl's dataclass `RolloutConfig`."""
        if refused := list(_refusals(config)):
            raise InvalidRequestError(f"Baton's rollouts do not support {'; '.join(refused)}")
        connection = config.engine_kwargs.get("baton") or {}
        # Every sampling field is set, because the cluster would fill one in from the model's generation_config.json.
        defaults = SamplingParams(
            temperature=config.temperature,
            top_k=config.top_k,
            top_p=config.top_p,
            min_p=0.0,
            repetition_penalty=1.0,
            ignore_eos=config.ignore_eos,
            return_routed_experts=config.enable_rollout_routing_replay,
        )
        return cls(
            address=connection.get("address", DEFAULT_ADDRESS),
            tls_ca=connection.get("tls_ca"),
            defaults=defaults,
            logprobs_mode=_LOGPROBS_MODES[config.logprobs_mode],
            seed=config.seed,
            dtype=config.dtype,
            response_length=config.response_length,
            max_length=config.prompt_length + config.response_length,
            max_model_len=config.max_model_len,
            sleeps=config.free_cache_engine and config.enable_sleep_mode,
        )

    def check_cluster(self, info: ModelInfo) -> None:
        """Refuse a cluster that would not give the rollouts that the config describes."""
        if (dtype := info.arithmetic.get("compute_dtype")) != self.dtype:
            raise InvalidRequestError(
                f"rollout.dtype is {self.dtype}, but the cluster's --compute-dtype is {dtype or 'unknown'}: "
                "give both the same one"
            )
        needed = min(self.max_length, self.max_model_len or self.max_length)
        if info.max_model_len < needed:
            raise InvalidRequestError(
                f"a rollout may have {needed} tokens with its prompt, but the cluster's --max-model-len is "
                f"{info.max_model_len}: raise that, or lower rollout.max_model_len"
            )

    def params_for(self, requested: Mapping[str, Any], num_prompt_tokens: int) -> SamplingParams:
        """Translate the `sampling_params` of one call by an agent loop."""
        fields = dict(requested)
        wants_logprobs = fields.pop("logprobs", False)
        if "max_new_tokens" in fields and "max_tokens" not in fields:  # SGLang's name for it
            fields["max_tokens"] = fields.pop("max_new_tokens")
        if unknown := fields.keys() - _SAMPLING_KEYS:
            raise InvalidRequestError(
                f"Baton's rollouts do not support {', '.join(sorted(unknown))} in sampling_params"
            )
        given = {name: value for name, value in fields.items() if value is not None}
        given["max_tokens"] = self._max_tokens(given.get("max_tokens"), num_prompt_tokens)
        if wants_logprobs:
            given |= {"logprobs": 0, "logprobs_mode": self.logprobs_mode}
        return dataclasses.replace(self.defaults, **given)

    def _max_tokens(self, requested: int | None, num_prompt_tokens: int) -> int:
        """Limit a turn as verl's own backends do. A later turn's prompt holds the earlier turns, so less is left."""
        if requested is None:
            requested = max(1, min(self.response_length, self.max_length - num_prompt_tokens))
        if self.max_model_len is None:
            return requested
        if num_prompt_tokens >= self.max_model_len:
            raise ContextLengthError(
                f"{ContextLengthError.WORDS}: it has {num_prompt_tokens} tokens, and rollout.max_model_len is "
                f"{self.max_model_len}"
            )
        return min(requested, self.max_model_len - num_prompt_tokens)


def _refusals(config: Any) -> Iterator[str]:
    known = READ_HERE | READ_BY_VERL | CHANGE_NO_ANSWER
    for option in dataclasses.fields(config):
        value = getattr(config, option.name)
        default = option.default if option.default_factory is dataclasses.MISSING else option.default_factory()
        if option.name not in known and value != default:
            advice = f" ({_ADVICE[option.name]})" if option.name in _ADVICE else ""
            yield f"rollout.{option.name}={value}{advice}"
    if config.logprobs_mode not in _LOGPROBS_MODES:
        yield f"rollout.logprobs_mode={config.logprobs_mode} (only {' and '.join(_LOGPROBS_MODES)})"
    if not config.val_kwargs.do_sample and config.val_kwargs.temperature > 0:
        yield "rollout.val_kwargs.do_sample=False with a temperature (verl would sample: set the temperature to 0)"
    if config.checkpoint_engine.backend != "naive":
        yield f"rollout.checkpoint_engine.backend={config.checkpoint_engine.backend} (only naive)"
    for name in ("mtp", "qat"):
        if (getattr(config, name) or {}).get("enable"):
            yield f"rollout.{name}.enable=True"
    for engine, options in config.engine_kwargs.items():
        allowed = _CONNECTION_OPTIONS if engine == "baton" else ()
        yield from (f"rollout.engine_kwargs.{engine}.{name}" for name in options or () if name not in allowed)
