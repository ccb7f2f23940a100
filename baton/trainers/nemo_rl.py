"""A generation backend for NeMo-RL. It lives in NeMo-RL's driver, and the cluster has a Ray of its own.

NeMo-RL starts its policy's side of a refit first. So these methods do their side before they return, and give a
finished reference where it expects one to wait for.
"""

import io
import pickle
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from queue import SimpleQueue
from typing import Any

import ray
import torch
from nemo_rl.distributed.batched_data_dict import BatchedDataDict
from nemo_rl.models.generation.interfaces import GenerationInterface, verify_right_padding

from baton.admin import Admin
from baton.client import Client
from baton.errors import InvalidRequestError
from baton.llm import LLM
from baton.outputs import RequestOutput
from baton.params import SamplingParams
from baton.trainers.rollouts import roll_out, seed_of

Named = tuple[str, torch.Tensor]

_SOCKET_TIMEOUT_MS = 120_000
_MEDIA_KEYS = "vllm_images", "vllm_audios", "vllm_videos"  # each has a list for every prompt


class BatonGeneration(GenerationInterface):  # type: ignore[misc]
    """`config["baton_cfg"]` has the `address` of a cluster, or else options for `baton.LLM`; and a `seed`."""

    def __init__(self, config: dict[str, Any]) -> None:
        self.cfg = config
        options = dict(config.get("baton_cfg") or {})
        self._seed = options.pop("seed", 0)
        self._returns_routes = options.get("enable_return_routed_experts", False)
        self._is_colocated = config.get("colocated", {}).get("enabled", False)
        self._open = ExitStack()
        address = options.get("address") or self._open.enter_context(LLM(config["model_name"], **options)).grpc_address
        self._client = self._open.enter_context(Client(address, options.get("api_key")))
        self._admin = self._open.enter_context(Admin(address, options.get("admin_key")))
        self._max_model_len = self._client.model_info().max_model_len
        self._num_batches = 0
        self._shapes: dict[str, Any] = {}
        self._group: Any = None

    def generate(self, data: Any, greedy: bool = False) -> Any:
        if given := [key for key in _MEDIA_KEYS if any(map(len, data.get(key) or ()))]:
            raise InvalidRequestError(f"Baton's rollouts do not support images, audio or video, as in {given[0]}")
        verify_right_padding(data, self.cfg["_pad_token_id"])
        prompts = [row[:length].tolist() for row, length in zip(data["input_ids"], data["input_lengths"], strict=True)]
        stops = data.get("stop_strings") or [None] * len(prompts)
        self._num_batches += 1
        fitting = [index for index, prompt in enumerate(prompts) if len(prompt) < self._max_model_len]
        params = [self._params(greedy, stops[index], index) for index in fitting]
        replies = roll_out(self._client, [prompts[index] for index in fitting], params)
        return self._padded(prompts, dict(zip(fitting, replies, strict=True)), data["input_ids"].shape[1])

    def _params(self, greedy: bool, stop_strings: list[str] | None, index: int) -> SamplingParams:
        config = self.cfg
        return SamplingParams(
            max_tokens=config["max_new_tokens"],
            temperature=0 if greedy else config["temperature"],
            top_p=1 if config["top_p"] is None else config["top_p"],
            top_k=config["top_k"] or 0,
            min_p=0,
            repetition_penalty=1,
            stop=sorted({*(config["stop_strings"] or ()), *(stop_strings or ())}),
            stop_token_ids=config["stop_token_ids"] or (),
            bad=config.get("bad_words") or (),
            seed=seed_of(self._seed, self._num_batches, index),
            logprobs=0,
            logprobs_mode="raw" if greedy else "processed",
            return_routed_experts=self._returns_routes,
        )

    def _padded(self, prompts: list[list[int]], replies: dict[int, RequestOutput], width: int) -> Any:
        """A prompt that fills the context has no reply, and counts as truncated."""
        lengths = torch.tensor([len(prompt) for prompt in prompts], dtype=torch.long)
        counts = torch.zeros_like(lengths)
        width += max((len(reply.outputs[0].token_ids) for reply in replies.values()), default=0)
        output_ids = torch.full((len(prompts), width), self.cfg["_pad_token_id"])
        logprobs = torch.zeros(len(prompts), width)
        truncated = torch.ones(len(prompts), dtype=torch.bool)
        more = {}
        for row, prompt in enumerate(prompts):
            output_ids[row, : len(prompt)] = torch.tensor(prompt)
        for row, reply in replies.items():
            (output,) = reply.outputs
            counts[row] = len(output.token_ids)
            own = slice(len(prompts[row]), len(prompts[row]) + len(output.token_ids))
            output_ids[row, own] = torch.tensor(output.token_ids)
            logprobs[row, own] = torch.tensor(output.logprobs)
            truncated[row] = output.finish_reason == "length"
            if (of_prompt := reply.prompt_routed_experts) is not None:
                if "routed_experts" not in more:  # a token that has taken none gets the first ones
                    first = torch.arange(of_prompt.shape[2], dtype=torch.int16)
                    more["routed_experts"] = first.repeat(len(prompts), width, of_prompt.shape[1], 1)
                taken = [torch.tensor(each) for each in (of_prompt, output.routed_experts) if each is not None]
                more["routed_experts"][row, : own.stop - 1] = torch.cat(taken)
        return BatchedDataDict(
            output_ids=output_ids,
            logprobs=logprobs,
            generation_lengths=counts,
            unpadded_sequence_lengths=lengths + counts,
            truncated=truncated,
            **more,
        )

    def prepare_for_generation(self, *args: Any, tags: list[str] | None = None, **kwargs: Any) -> bool:
        """New weights can come in sleep, so it wakes only for the second half of a refit."""
        if tags != ["weights"]:
            self._admin.wake()
        return True

    def finish_generation(self, *args: Any, **kwargs: Any) -> bool:
        if self._is_colocated:
            self._admin.sleep()
        return True

    def blocks_training(self) -> bool:
        return bool(self._is_colocated)

    def invalidate_kv_cache(self) -> bool:
        self._admin.reset_prefix_cache()
        return True

    def shutdown(self) -> bool:
        self._open.close()
        return True

    def prepare_refit_info(self, state_dict_info: dict[str, Any]) -> None:
        self._shapes = state_dict_info

    def get_inference_world_size(self) -> int:
        """The driver receives for all workers."""
        return 1

    def init_collective(self, ip: str, port: int, world_size: int, *, train_world_size: int) -> list[Any]:
        from nemo_rl.distributed.stateless_process_group import StatelessProcessGroup

        if world_size != train_world_size + 1:
            raise InvalidRequestError("Baton is one rank of a refit: take its size from get_inference_world_size()")
        self._group = StatelessProcessGroup(ip, port, train_world_size, world_size)
        self._group.init_nccl_communicator(torch.cuda.current_device())
        return [ray.put(True)]

    def update_weights_from_collective(self) -> list[Any]:
        from nemo_rl.utils.packed_tensor import packed_broadcast_consumer

        batches: SimpleQueue[list[Named] | BaseException | None] = SimpleQueue()

        def received() -> Iterator[Named]:
            for batch in iter(batches.get, None):
                if isinstance(batch, BaseException):
                    raise batch
                yield from batch

        def to_host(batch: list[Named]) -> None:
            batches.put([(name, tensor.to("cpu", copy=True)) for name, tensor in batch])

        with ThreadPoolExecutor(1) as pool:
            updating = pool.submit(self._admin.update_weights, received())
            try:
                packed_broadcast_consumer(iter(self._shapes.items()), self._group, 0, to_host)
            except BaseException as error:
                batches.put(RuntimeError(f"the broadcast broke off: {error!r}"))
                raise
            batches.put(None)
        updating.result()
        return [ray.put(True)]

    def update_weights_via_ipc_zmq(self) -> list[Any]:
        """Each of this machine's GPUs has a rank that offers all the weights, in step with the others. One is read."""
        first, *others = (self._offered_on(device, is_read=not device) for device in range(torch.cuda.device_count()))
        with ThreadPoolExecutor(1 + len(others)) as pool:
            passing = list(map(partial(pool.submit, list), others))
            self._admin.update_weights(first)
        for each in passing:
            each.result()
        return [ray.put(True)]

    def _offered_on(self, device: int, is_read: bool) -> Iterator[Named]:
        import zmq
        from nemo_rl.models.policy.utils import IPCProtocol, calculate_aligned_size, rebuild_cuda_tensor_from_ipc
        from nemo_rl.utils.nvml import get_device_uuid

        with zmq.Context() as context, context.socket(zmq.REP) as socket:
            socket.rcvtimeo = socket.sndtimeo = socket.linger = _SOCKET_TIMEOUT_MS
            socket.connect(f"ipc:///tmp/{get_device_uuid(device)}.sock")
            while (offer := _Offer(io.BytesIO(socket.recv())).load()) != IPCProtocol.COMPLETE:
                handle, names, _ = offer
                buffer = rebuild_cuda_tensor_from_ipc(handle, device) if is_read else None
                start = 0
                for name in names if is_read else ():
                    shape, dtype = self._shapes[name]
                    size = torch.Size(shape).numel() * dtype.itemsize
                    yield name, buffer[start : start + size].view(dtype).view(shape).to("cpu", copy=True)  # type: ignore[index]
                    start += calculate_aligned_size(size)
                del buffer
                socket.send(IPCProtocol.ACK.value.encode())
            socket.send(IPCProtocol.ACK.value.encode())


class _Offer(pickle.Unpickler):
    """NeMo-RL pickles its offers. This reads the few types that a CUDA handle has, and runs nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        of_torch = module in ("torch", "torch.storage") and name in (
            "Tensor",
            "Size",
            "uint8",
            "TypedStorage",
            "UntypedStorage",
        )
        if of_torch or (module, name) == ("nemo_rl.models.policy.utils", "IPCProtocol"):
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"an offer of weights has a {module}.{name}")
