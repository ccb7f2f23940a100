"""Checks Baton's lists of rollout options against verl's own config. It runs in verl's environment."""

import dataclasses

import hydra
import pytest
from verl.utils.config import omega_conf_to_dataclass

from baton import InvalidRequestError
from baton.trainers.verl import settings

REFUSED = {
    "do_sample=False": "do_sample",
    "+repetition_penalty=1.2": "repetition_penalty",
    "over_sample_rate=0.1": "over_sample_rate",
    "quantization=fp8": "quantization",
    "quantization_config_file=a.json": "quantization_config_file",
    "+limit_images=2": "limit_images",
    "+layer_name_map.a=b": "layer_name_map",
}
REFUSED_IN_PART = {
    "logprobs_mode=raw_logits": "logprobs_mode",
    "val_kwargs.temperature=1": "val_kwargs.do_sample",
    "checkpoint_engine.backend=nccl": "checkpoint_engine.backend",
    "+engine_kwargs.vllm.kv_cache_dtype=fp8": "engine_kwargs.vllm.kv_cache_dtype",
    "+engine_kwargs.baton.adress=a": "engine_kwargs.baton.adress",
}
REFUSED_ELSEWHERE = {
    "actor_rollout_ref.model.mtp.enable=True": "mtp.enable",
    "actor_rollout_ref.actor.fsdp_config.qat.enable=True": "qat.enable",
}


def rollout_config(*overrides):
    config = hydra.compose("ppo_trainer", ["actor_rollout_ref.rollout.name=baton", *overrides])
    return omega_conf_to_dataclass(config.actor_rollout_ref.rollout)


def in_rollout(override):
    return "+" * override.startswith("+") + "actor_rollout_ref.rollout." + override.removeprefix("+")


with hydra.initialize_config_module("verl.trainer.config", version_base=None):
    settings.Settings.read(rollout_config())
    listed = settings.READ_HERE | settings.READ_BY_VERL | settings.CHANGE_NO_ANSWER
    differing = {each.name for each in dataclasses.fields(rollout_config())} ^ {*listed, *REFUSED.values()}
    assert not differing, differing
    cases = {in_rollout(override): name for override, name in (REFUSED | REFUSED_IN_PART).items()} | REFUSED_ELSEWHERE
    for override, name in cases.items():
        config = rollout_config(override)
        with pytest.raises(InvalidRequestError, match=rf"support rollout\.{name}\b"):
            settings.Settings.read(config)
