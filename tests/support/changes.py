"""A seeded run on a real cluster: callers change it at random while clients stream, and its controller is killed.

Each kind of change has one caller. So that caller knows what the cluster should show after each of its calls.
"""

import os
import random
import signal
import threading
import time
from collections import Counter
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import count

import httpx
import peft
from safetensors.torch import load_file

from baton import Admin, BatonError, SamplingParams
from baton.errors import NotFoundError
from baton.transport import rpc
from baton.v1 import admin_pb2 as pb
from tests.support.adapters import adapted_model
from tests.support.faults import streamed
from tests.support.models import save_tiny_model
from tests.support.workloads import random_prompt

HANG_S = 300  # far longer than any call or reply should take, even on a busy machine


class OverlappingChanges:
    def __init__(self, cluster, first_folder, tmp_path, seed):
        self.cluster = cluster
        self.seed = seed
        self.tally = Counter()
        self.checkpoints = [first_folder, save_tiny_model(tmp_path / "second", seed=1)]
        self.adapters = {name: adapted_model(first_folder, seed) for seed, name in enumerate(["red", "blue"])}
        self.folder = tmp_path
        for name, model in self.adapters.items():
            model.save_pretrained(tmp_path / name)
        rng = random.Random(seed)
        settings = [SamplingParams(n=2, max_tokens=size, ignore_eos=True, seed=0, logprobs=0) for size in (8, 150, 400)]
        self.requests = [(random_prompt(rng, 40), params) for params in settings]
        self._is_over = threading.Event()
        self._open_calls = set()
        self._may_sleep_until = 0.0
        self._policy_until = {None: float("inf")}  # until when "policy" may have meant each adapter; None is unloaded
        self._record_references()

    def _record_references(self):
        """From the cluster before any fault. Other tests hold such replies to a fresh cluster's, and to PEFT."""
        self.references = {}
        self.digests = {}
        with Admin(self.cluster.grpc_address) as admin:
            for index in (1, 0):
                admin.update_weights(self.checkpoints[index], f"{index}-first")
                for adapter in (None, *self.adapters):
                    if adapter:
                        admin.load_lora_adapter("policy", self.folder / adapter, replace=True)
                        self.digests[adapter] = self.cluster.client.model_info().adapters["policy"]
                    for number, request in enumerate(self.requests):
                        output = self.cluster.client.generate(*request, model=adapter and "policy")
                        self.references[index, adapter, number] = _choices(output)
            admin.unload_lora_adapter("policy")
        assert len(set(map(repr, self.references.values()))) == len(self.references)

    def play(self, num_restarts, num_kills):
        """Go on until both numbers have been reached. Returns counts of what happened."""
        endless = [self._stream, self._stream, self._update, self._adapt, self._resize, self._sleep]
        pool = ThreadPoolExecutor(len(endless) + 2)
        rngs = (random.Random(f"{self.seed} {index}") for index in count())
        bounded = [pool.submit(self._restart, next(rngs), num_restarts), pool.submit(self._kill, next(rngs), num_kills)]
        everyone = bounded + [pool.submit(actor, next(rngs)) for actor in endless]
        try:
            deadline = time.monotonic() + (num_restarts + 1) * HANG_S
            while not all(each.done() for each in bounded):
                for each in wait(everyone, 1, FIRST_EXCEPTION).done:
                    each.result()
                assert time.monotonic() < deadline, f"these calls hang: {self._open_calls}"
        finally:
            self._is_over.set()
            pool.shutdown(wait=False)
        for each in everyone:
            each.result(HANG_S)
        return self.tally

    def _turns(self, rng, longest_pause_s):
        while not self._is_over.wait(rng.uniform(0, longest_pause_s)):
            yield

    def _info(self):
        """A router that leaves closes its idle connections."""
        while True:
            with suppress(httpx.TransportError):
                return self._http("GET", "/cluster_info").json()
            time.sleep(0.1)

    def _http(self, method, path, **body):
        with httpx.Client(base_url=self.cluster.http.base_url, trust_env=False, timeout=HANG_S) as http:
            reply = http.request(method, path, headers=self.cluster.as_admin, json=body or None)
        if reply.status_code != 200:
            raise BatonError(reply.json()["error"]["message"])
        return reply

    @contextmanager
    def _calling(self, kind, refused_in_sleep=False):
        """Yields a list, which has an item afterwards if the call succeeded."""
        epoch = self._info()["controller"]["epoch"]
        began_at = time.monotonic()
        self.tally["calls that overlapped another"] += bool(self._open_calls)
        self._open_calls.add(kind)
        successes = []
        try:
            yield successes
        except BatonError as error:
            if not (refused_in_sleep and "is asleep" in str(error) and self._may_sleep_until > began_at):
                raise
            self.tally[f"{kind} refused in sleep"] += 1
        else:
            successes.append(True)
            self.tally[f"{kind} succeeded"] += 1
        self._open_calls.remove(kind)
        if kind != "restart":
            self.tally["calls that outlasted their controller"] += self._info()["controller"]["epoch"] > epoch

    def _stream(self, rng):
        for _ in self._turns(rng, 1):
            number = rng.randrange(len(self.requests))
            prompt, params = self.requests[number]
            model = rng.choice([None, "policy"])
            began_at = time.monotonic()
            try:
                output, _ = streamed(self.cluster.client, prompt, replace(params, timeout=HANG_S), model=model)
            except NotFoundError:
                assert model and self._policy_until[None] > began_at
                continue
            except BatonError as error:
                assert "is asleep" in str(error) and self._may_sleep_until > began_at, error
                continue
            checkpoint = 0 if output.usage.weights_version == "0" else int(output.usage.weights_version[0])
            adapters = [name for name, until in dict(self._policy_until).items() if name and until > began_at]
            possible = [self.references[checkpoint, adapter, number] for adapter in (adapters if model else [None])]
            is_aborted = any(each.finish_reason == "abort" for each in output.outputs)
            ours = _choices(output)
            if is_aborted:
                possible = [[whole[: len(part)] for whole, part in zip(each, ours, strict=True)] for each in possible]
            assert ours in possible
            self.tally["replies that were aborted" if is_aborted else "replies that were whole"] += 1
            self.tally["replies that were kept"] += any(each.weights_changes for each in output.outputs)
            self.tally["replies on an adapter"] += bool(model)
            self.tally["replies on updated weights"] += checkpoint

    def _update(self, rng):
        """An update that keeps replies sends the same tensors again, so that those too have a reference."""
        index = 0
        with Admin(self.cluster.grpc_address) as admin:
            for serial, _ in enumerate(self._turns(rng, 4)):
                mode = rng.choice(["wait", "abort", "keep"])
                index = index if mode == "keep" else 1 - index
                version = f"{index}-{serial}"
                folder = self.checkpoints[index]
                with self._calling("update"):
                    if rng.random() < 0.5:
                        reply = self._http("POST", "/update_weights", checkpoint=folder, version=version, mode=mode)
                        assert reply.json() == {"weights_version": version}
                    else:
                        assert (
                            admin.update_weights(load_file(f"{folder}/model.safetensors"), version, mode=mode)
                            == version
                        )
                assert self._info()["weights_version"] == version

    def _adapt(self, rng):
        present = None
        with Admin(self.cluster.grpc_address) as admin:
            for _ in self._turns(rng, 3):
                new = rng.choice([each for each in (None, *self.adapters) if each != present])
                self._policy_until[new] = float("inf")
                with self._calling("load" if new else "unload"):
                    if new is None:
                        admin.unload_lora_adapter("policy")
                    elif rng.random() < 0.5:
                        path = str(self.folder / new)
                        self._http(
                            "POST", "/v1/load_lora_adapter", lora_name="policy", lora_path=path, load_inplace=True
                        )
                    else:
                        model = self.adapters[new]
                        tensors = peft.get_peft_model_state_dict(model)
                        admin.load_lora_adapter("policy", tensors, model.peft_config["default"], replace=True)
                self._policy_until[present] = time.monotonic()
                present = new
                assert self.cluster.client.model_info().adapters.get("policy") == self.digests.get(new)

    def _resize(self, rng):
        counts = {"context": 1, "generation": 1}
        with Admin(self.cluster.grpc_address) as admin:
            for _ in self._turns(rng, 10):
                context, generation = rng.choice([(0, 1), (1, 1), (0, 2)])
                wanted = {"context": context, "generation": generation}
                with self._calling("scale", refused_in_sleep=True) as succeeded:
                    if rng.random() < 0.5:
                        self._http("POST", "/scale", **wanted)
                    else:
                        with rpc.raising_errors():  # as a plain gRPC caller, which gives no id and repeats nothing
                            admin._stub.Scale(pb.ScaleRequest(**wanted))
                counts = wanted if succeeded else counts
                info = self._info()
                if info["restart"]["state"] != "running":  # a restart has one more for a while
                    assert Counter(each["role"] for each in info["workers"]) == +Counter(counts)

    def _sleep(self, rng):
        with Admin(self.cluster.grpc_address) as admin:
            for _ in self._turns(rng, 15):
                self._may_sleep_until = float("inf")
                with self._calling("sleep"):
                    admin.sleep(abort=rng.random() < 0.5)
                assert self._info()["state"] == "asleep"
                time.sleep(rng.uniform(0, 1))
                with self._calling("wake"):
                    self._http("POST", "/wake_up")
                self._may_sleep_until = time.monotonic()
                assert self._info()["state"] != "asleep"

    def _restart(self, rng, num_restarts):
        with Admin(self.cluster.grpc_address) as admin:
            for _ in self._turns(rng, 8):
                blocks = rng.randrange(1025, 1100)
                with self._calling("restart", refused_in_sleep=True) as succeeded:
                    admin.restart(kv_blocks=blocks)
                if succeeded:
                    assert {each.get("blocks") for each in self._info()["workers"]} <= {blocks, None}
                if self.tally["restart succeeded"] == num_restarts:
                    return

    def _kill(self, rng, num_kills):
        """Each time, wait for a call of a kind that is picked at random, though not for long."""
        for _ in self._turns(rng, 8):
            kinds = rng.choice([{"scale"}, {"update"}, {"load", "unload"}, {"sleep", "wake"}, {"restart"}])
            pid = self._info()["controller"]["pid"]
            deadline = time.monotonic() + 10
            while not kinds & set(self._open_calls) and time.monotonic() < deadline:
                time.sleep(0.005)
            time.sleep(rng.uniform(0, 0.1))
            with suppress(ProcessLookupError):  # it has been replaced already
                os.kill(pid, signal.SIGKILL)
                self.tally["controllers killed"] += 1
            while self._info()["controller"]["pid"] == pid and not self._is_over.wait(0.5):
                pass
            if self.tally["controllers killed"] == num_kills:
                return


def _choices(output):
    return [list(zip(each.token_ids, each.logprobs or (), strict=True)) for each in output.outputs]
