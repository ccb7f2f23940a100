"""The calls that no training run of the tests makes, through verl's registries. It takes verl's arguments."""

import asyncio
import sys

import pytest
from confined import ray_for_verl

import baton


async def main():
    # These import Ray, which has to be confined first.
    import hydra
    import torch
    from verl.workers.rollout.base import get_rollout_class
    from verl.workers.rollout.replica import get_rollout_replica_class

    with hydra.initialize_config_module("verl.trainer.config", version_base=None):
        config = hydra.compose("ppo_trainer", sys.argv[1:]).actor_rollout_ref
    admin = baton.Admin(config.rollout.engine_kwargs.baton.address)
    replica = get_rollout_replica_class("baton")(0, config.rollout, config.model)
    with pytest.raises(baton.InvalidRequestError, match="standalone"):
        await replica.init_standalone()
    with pytest.raises(baton.InvalidRequestError, match="reward model"):
        await replica.init_colocated(None)
    await replica.launch_servers()

    async def generate(**others):
        request = {"temperature": 0, "ignore_eos": True}
        return await replica.server_handle.generate.remote("id", list(range(5, 55)), request, **others)

    with pytest.raises(baton.InvalidRequestError, match="image_data"):
        await generate(image_data=["a picture"], video_data=None)
    first = await generate()
    assert (await generate()).extra_fields["num_cached_tokens"] > 0
    await replica.clear_kv_cache()
    assert (await generate()).extra_fields["num_cached_tokens"] == 0
    await replica.abort_all_requests(reject_request=True)
    assert (await generate()).stop_reason == "aborted"
    await replica.resume_generation()

    # An earlier job has left the cluster asleep, and with weights of its own.
    admin.update_weights(config.model.path, "of-an-earlier-job")
    admin.sleep()
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    rollout = get_rollout_class("baton")(config.rollout, config.model, device_mesh=None)
    assert admin.status()["state"] == "serving"
    with pytest.raises(baton.InvalidRequestError, match="it has version of-an-earlier-job"):
        await rollout.update_weights(iter([]), peft_config={"lora_alpha": 1}, base_sync_done=True)
    await rollout.release()
    assert admin.status()["state"] == "asleep"
    await replica.wake_up()
    assert (await generate()).token_ids == first.token_ids


with ray_for_verl():
    asyncio.run(main())
