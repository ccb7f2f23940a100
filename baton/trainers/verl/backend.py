"""The classes that verl calls. They run in verl's Ray, and use a cluster that is already running.

verl puts a `BatonRollout` in each training process, and the first of those sends the weights. verl's driver has a
`BatonReplica` for every few training processes. All replicas share one `BatonServer`, a Ray actor that the agent loops
call, because the cluster balances its own load.
"""

import asyncio
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import ray
import torch
from verl.workers.rollout.base import BaseRollout
from verl.workers.rollout.replica import RolloutReplica, TokenOutput

from baton.admin import Admin
from baton.client import Client
from baton.errors import InvalidRequestError
from baton.trainers.rollouts import ADAPTER_NAME
from baton.trainers.verl.sampler import Policy, Sampler
from baton.trainers.verl.settings import Settings

# Each of these is called in every training process, with verl's rollout config, once the cluster has been reached.
ON_CONNECT: list[Callable[[Any, Settings, Client], None]] = []

_SERVER_NAME = "baton-server"  # Ray gives each job a namespace of its own
# Ray queues an actor's calls past this many. The call to resume must never queue behind requests that wait for it.
_MAX_CALLS = 2**20


class BatonRollout(BaseRollout):  # type: ignore[misc]
    """A training process's side of the backend. verl calls each method in all training processes at once."""

    def __init__(self, config: Any, model_config: Any, device_mesh: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(config, model_config, device_mesh, *args, **kwargs)
        settings = Settings.read(self.config)
        self._admin = Admin(settings.address, tls_ca=settings.tls_ca)
        self._is_sender = torch.distributed.get_rank() == 0
        self._weights_version: str | None = None  # it names the last weights that this process sent
        if self._is_sender:
            self._admin.wake()  # an earlier job may have ended while the cluster slept
        torch.distributed.barrier()
        with Client(settings.address, tls_ca=settings.tls_ca) as client:
            self._cluster_at_start = client.model_info()
            settings.check_cluster(self._cluster_at_start)
            for call in ON_CONNECT:
                call(self.config, settings, client)

    async def resume(self, tags: list[str]) -> None:
        if self._is_sender:
            self._admin.wake(tags)

    async def release(self) -> None:
        if self._is_sender:
            await ray.get_actor(_SERVER_NAME).sleep.remote()

    async def update_weights(
        self,
        weights: Iterable[tuple[str, torch.Tensor]],
        wire_format: str = "named_tensors",
        *,
        peft_config: Mapping[str, Any] | None = None,
        base_sync_done: bool = True,
        global_steps: int | None = None,
    ) -> None:
        """Send the model's weights, or its adapter. Before the first adapter, verl may send the weights under it."""
        if wire_format != "named_tensors":
            raise InvalidRequestError(f"Baton takes weights as named_tensors, and not as {wire_format}")
        if not self._is_sender:
            for _ in weights:  # making each tensor gathers its shards, which takes all processes
                pass
            return
        is_adapter = peft_config is not None and base_sync_done
        if is_adapter:
            self._weights_version = self._weights_version or self._own_version_of_cluster()
            self._admin.load_lora_adapter(ADAPTER_NAME, dict(weights), peft_config, replace=True)
        else:
            version = None if global_steps is None else f"step-{global_steps}"
            self._weights_version = self._admin.update_weights(weights, version)
        policy = Policy(global_steps, self._weights_version, ADAPTER_NAME if is_adapter else None)
        await ray.get_actor(_SERVER_NAME).set_policy.remote(policy)

    def _own_version_of_cluster(self) -> str:
        """verl sends an adapter alone if it takes the cluster to have loaded the model. Check that the cluster has."""
        info = self._cluster_at_start
        if (info.model, info.weights_version) != (self.model_config.path, "0"):
            raise InvalidRequestError(
                f"with rollout.load_format={self.config.load_format}, the cluster must have version 0 of "
                f"{self.model_config.path}, but it has version {info.weights_version} of {info.model}: "
                "start it again, or set rollout.load_format=dummy"
            )
        return info.weights_version


class BatonServer:
    """The Ray actor that verl's agent loops and replicas call. Its methods have the names that verl uses."""

    def __init__(self, settings: Settings) -> None:
        self._sleeps = settings.sleeps
        self._admin = Admin(settings.address, tls_ca=settings.tls_ca)
        self._sampler = Sampler(settings)

    async def generate(
        self, request_id: str, prompt_ids: Sequence[int], sampling_params: Mapping[str, Any], **others: Any
    ) -> Any:
        if given := [name for name, value in others.items() if value]:  # such as image_data
            raise InvalidRequestError(f"Baton's rollouts do not support {', '.join(given)}")
        turn = await self._sampler.generate(prompt_ids, sampling_params)
        return TokenOutput(
            token_ids=turn.token_ids,
            log_probs=turn.logprobs,
            routed_experts=turn.routed_experts,
            stop_reason="aborted" if turn.is_aborted else "completed",
            extra_fields={"global_steps": turn.step, "num_cached_tokens": turn.num_cached_tokens},
        )

    async def set_policy(self, policy: Policy) -> None:
        self._sampler.set_policy(policy)

    async def abort_all_requests(self, reject_request: bool = False) -> None:
        await self._sampler.pause(aborts_arrivals=reject_request)

    async def resume_generation(self) -> None:
        await self._sampler.resume()

    async def sleep(self) -> None:
        if self._sleeps:
            await asyncio.to_thread(self._admin.sleep)

    async def wake_up(self) -> None:
        await asyncio.to_thread(self._admin.wake)

    async def clear_kv_cache(self) -> None:
        await asyncio.to_thread(self._admin.reset_prefix_cache)

    async def http_address(self) -> str:
        status = await asyncio.to_thread(self._admin.status)
        return str(status["routers"][0]["http"])


class BatonReplica(RolloutReplica):  # type: ignore[misc]
    """The driver's side of the backend. verl's base class passes most calls on to the server."""

    async def launch_servers(self) -> None:
        options = {"name": _SERVER_NAME, "get_if_exists": True, "num_cpus": 0, "max_concurrency": _MAX_CALLS}
        server: Any = ray.remote(BatonServer).options(**options).remote(Settings.read(self.config))
        self.servers = [server]
        self._server_handle = server
        self._server_address = await server.http_address.remote()

    async def init_standalone(self) -> None:
        raise InvalidRequestError(
            "Baton's rollouts do not support standalone replicas, as for trainer_mode=separate_async, a reward model "
            "or a teacher"
        )

    async def init_colocated(self, resource_pool: Any) -> None:
        raise InvalidRequestError("Baton's rollouts do not support replicas for a reward model or a teacher")

    async def start_profile(self, **kwargs: Any) -> None:
        """verl calls this on each step that it profiles. The cluster is outside verl's job, and is not profiled."""

    async def stop_profile(self) -> None:
        """See `start_profile`."""
