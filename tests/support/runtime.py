"""A pretend runtime for the real controller. Its workers hold names of weights, and its routers pretend streams."""

import asyncio
import contextvars
import uuid
from dataclasses import dataclass, replace
from itertools import count

from baton import StartupError, UnavailableError
from baton.concurrency import until
from baton.deploy.control.controller import Controller
from baton.deploy.control.nodes import Node
from baton.deploy.hosts.host import READY
from baton.deploy.hosts.router import RouterHost
from baton.deploy.hosts.stage import StageProcessHost
from baton.deploy.hosts.worker import Loaded, WorkerHost
from baton.errors import ForbiddenError
from baton.transport.members import RouterReport
from baton.version import ARITHMETIC_VERSION

_EPOCH = contextvars.ContextVar("epoch", default=None)


def failing(only=None):
    def on_load(worker, version):
        if only in (None, version):
            raise StartupError("out of memory")

    return on_load


class Process:
    """It does what it is asked even if the controller that asked dies meanwhile, as a real process would."""

    def __init__(self, runtime, pid, node_id, deployment):
        self.runtime = runtime
        self.pid = pid
        self.name = str(pid)
        self.node_id = node_id
        self.deployment = deployment
        self.alive = True
        self.frozen = False
        self._has_answered = False

    def is_held_up(self):
        return not self._has_answered and not self.runtime.has_head.is_set()

    def kill(self):
        if self.runtime.is_current:
            self.alive = False

    def link(self):
        return self

    async def call(self, method, *arguments):
        return await asyncio.shield(self.runtime.outside(self._serve(method.__name__, arguments)))

    async def _serve(self, name, arguments):
        await asyncio.sleep(self.runtime.latency_s(self, name))
        if self.frozen:
            await asyncio.Event().wait()
        if not self.alive:
            raise UnavailableError("its process is gone")
        self._has_answered = True
        result = getattr(self, name)(*arguments)
        return await result if asyncio.iscoroutine(result) else result

    def check(self):
        return READY

    def import_backend(self):
        self.runtime.on_import()
        return self.runtime.arithmetic_version


class Stage(Process):
    KV_BLOCKS = 7
    has_cleaned_up = False

    def open(self, config, host):
        return self.pid

    def size(self, config, num_sharing, stages):
        self.sized_stages = stages
        return replace(config, kv_blocks=self.KV_BLOCKS, max_model_len=128)

    def processor(self):
        return "processor"

    def clean_up(self):
        self.has_cleaned_up = True


class Worker(Process):
    KV_BLOCKS = 8

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.address = ""
        self.weights = None
        self.adapters = set()
        self.copies = set()  # the keys of the weights on its disk
        self.num_loads = 0
        self.stages = []  # its earlier ones
        self._arithmetic_version = self.runtime.arithmetic_version
        self._epoch = 0

    @property
    def version(self):
        return self.weights and self.weights.version

    def _obey(self, epoch):
        if epoch < self._epoch:
            raise ForbiddenError("the controller has been replaced")
        self._epoch = epoch

    def open(self, config, host, port, placed):
        self.placed = placed
        self.stages = [each.link for each in placed]
        self.address = f"{host}:{port or self.pid}"
        assert [each.address for each in self.runtime.living].count(self.address) == 1, "its port is taken"
        return self.pid, self.address

    def size(self, config, num_sharing, offloaded_gib, stages):
        self.sized_stages = stages
        return replace(config, kv_blocks=self.KV_BLOCKS, max_model_len=128)

    def adopt(self, epoch, *_):
        self._obey(epoch)
        return self.weights

    def load(self, epoch, role, config, weights):
        self._obey(epoch)
        self.weights = None
        self.adapters = set()
        self.config = config
        assert len(self.stages) == config.pipeline_parallel_size - 1
        self.runtime.on_load(self, weights.version)
        self.weights = weights
        self.num_loads += 1
        return Loaded("fingerprint", "processor", 8, 128, self._arithmetic_version)

    def unload(self, epoch):
        self._obey(epoch)
        self.weights = None
        self.adapters = set()

    def set_adapters(self, epoch, adapters):
        self._obey(epoch)
        self.runtime.on_adapters(self)
        self.adapters = {each.digest for each in adapters}
        assert len(self.adapters) <= self.deployment.config.engine.max_loras + 1

    def stage(self, epoch, weights):
        self.runtime.on_stage(self)
        self.copies.update(weights.keys)

    def tidy(self, epoch, keys):
        self.copies &= keys

    def has_copy(self, key):
        return key in self.copies

    def check_update(self, *_):
        pass

    clean_up = reset_prefix_cache = check_update


@dataclass(eq=False)
class Stream:
    """It stays on its worker, and runs until the test ends it or a view aborts or keeps it."""

    router: "Router"
    worker: Worker
    weights_id: str
    adapter: str
    state: str = "running"

    @property
    def is_served(self):
        worker = self.worker
        has_weights = worker.weights and worker.weights.id == self.weights_id
        return self.router.alive and worker.alive and has_weights and self.adapter in {"", *worker.adapters}


class Router(Process):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.views = []
        self.streams = []
        self.is_leaving = False

    @property
    def view(self):
        return max(self.views, key=lambda view: (view.controller.epoch, view.serial))

    @property
    def running(self):
        return [stream for stream in self.streams if stream.state == "running"]

    def begin_stream(self, adapter="", choose=lambda members: members[0]):
        """Returns None if the view admits no request."""
        view = self.view
        members = [each for each in view.members if each.role == "generation" and each.address and not each.draining]
        if view.state != "serving" or not members or (adapter and adapter not in view.adapters):
            return None
        worker = self.runtime.attach(str(choose(members).pid))
        self.streams.append(stream := Stream(self, worker, view.weights_id, view.adapters.get(adapter, "")))
        return stream

    def prepare(self):
        pass

    def open(self, view, max_model_len, port, grpc_port, is_successor):
        self.views.append(view)
        return self.pid, port, grpc_port

    async def follow(self, view, last_report):
        self.views.append(view)
        for stream in self.running if self.view.mode != "wait" else ():
            stream.state = "aborted" if self.view.mode == "abort" else "kept"
        for _ in range(20):
            if self.view != view or self._report() != last_report:
                break
            await asyncio.sleep(0.05)
        return self._report()

    def _report(self):
        view = self.view
        draining = {member.address for member in view.members if member.draining}
        return RouterReport(
            num_requests=0 if view.state == "serving" else len(self.running),
            unreached_workers=frozenset(member.address for member in view.members if not self.runtime.reaches(member)),
            busy_workers=frozenset(each.worker.address for each in self.running) & draining,
            old_adapters=frozenset(each.adapter for each in self.running) - {"", *view.adapters.values()},
        )

    def describe(self):
        return self.runtime.describe()

    async def leave(self):
        self.is_leaving = True
        await until(lambda: not self.running)

    def stop(self):
        pass


class Runtime:
    """A controller that has been replaced is as good as dead: its tasks end, and change nothing."""

    def __init__(self, deployment, num_nodes, gpus):
        self._deployment = deployment
        self._nodes = []
        self._lost_node_ids = set()
        self._pids = count(1)
        self._saved = {}
        self._controllers_tasks = set()
        self.epoch = 0
        self.workers = []
        self.stages = []
        self.routers = []
        self.trials = []
        self.reservations = {}
        self.wanted_gpus = []
        self.has_head = asyncio.Event()  # a test clears it for as long as Ray's head is away
        self.has_head.set()
        self.latency_s = lambda process, method: 0.001 * (1 + process.pid % 3)
        self.on_load = lambda worker, version: None
        self.on_stage = lambda worker: None
        self.on_import = lambda: None
        self.on_adapters = lambda worker: None
        self.on_effect = lambda kind: None  # hears of each thing that a controller is about to do, and has done
        self.describe = dict
        self.reaches = lambda member: True  # whether the routers get an answer from a worker
        self.arithmetic_version = ARITHMETIC_VERSION  # of the code that is installed
        asyncio.get_running_loop().set_task_factory(self._make_task)
        for _ in range(num_nodes):
            self.add_node(gpus)

    def _make_task(self, loop, work, context=None):
        task = asyncio.Task(work, loop=loop, context=context)
        if (epoch := _EPOCH.get() if context is None else context.get(_EPOCH)) is not None:
            self._controllers_tasks.add(task)
            task.add_done_callback(self._controllers_tasks.discard)
            if epoch != self.epoch:
                loop.call_soon(task.cancel)
        return task

    def outside(self, work):
        """A task that belongs to no controller."""
        task = asyncio.create_task(work, context=contextvars.Context())
        task.add_done_callback(lambda _: task.cancelled() or task.exception())
        return task

    def add_node(self, gpus, cpus=4):
        self._nodes.append((f"node-{len(self._nodes)}", f"10.0.0.{len(self._nodes)}", cpus, gpus, gpus))

    def lose_node(self, node_id):
        self._lost_node_ids.add(node_id)
        for process in self.workers + self.stages:
            process.alive &= process.node_id != node_id

    @property
    def is_current(self):
        return _EPOCH.get() in (None, self.epoch)

    def renew_controller(self):
        """A controller that calls this, or in which `on_effect` does, goes no further."""
        if not self.is_current:
            raise asyncio.CancelledError
        for task in self._controllers_tasks:
            task.cancel()
        self.epoch += 1
        self._context = contextvars.Context()
        self._context.run(_EPOCH.set, self.epoch)
        self.controller = self._context.run(Controller, self._deployment, self)
        if _EPOCH.get() is not None:
            raise asyncio.CancelledError

    def ask(self, method, *arguments):
        """A task in the present controller's process, which dies with it."""
        return asyncio.create_task(getattr(self.controller, method)(*arguments), context=self._context.copy())

    def call(self, method, *arguments):
        """As through a router, which repeats a call with the same id to the next controller."""
        change_id = uuid.uuid4().hex

        async def repeat(method, *arguments):
            while True:
                await asyncio.wait([asking := self.ask(method, *arguments, change_id)])
                if not asking.cancelled():
                    return asking.result()

        async def call():
            result = await repeat(method, *arguments)
            return await repeat("await_change") if method == "restart" else result

        return self.outside(call())

    def _effect(self, kind):
        if not self.is_current:
            raise asyncio.CancelledError
        self.on_effect(kind)

    def read(self, item):
        return self._saved.get(item)

    def write(self, item, data):
        self._effect(f"before writing the {item}")
        self._saved[item] = data
        self._effect(f"after writing the {item}")

    def has_written(self):
        return self.has_head.is_set()

    async def until_ready(self):
        await self.has_head.wait()

    def attach(self, name):
        return next(each for each in self.workers + self.stages + self.routers if each.name == name)

    def end_all_but(self, actor_names, reservations):
        self.reservations = {name: held for name, held in self.reservations.items() if name in reservations}
        for process in self.workers + self.stages + self.routers + self.trials:
            process.alive &= process.name in actor_names

    def ask_for_nodes(self, gpus_of_stages):
        self.wanted_gpus = gpus_of_stages

    def nodes(self):
        return [Node(*each) for each in self._nodes if each[0] not in self._lost_node_ids]

    def this_node(self):
        return self._nodes[0][:2]

    async def reserve_gpus(self, node, gpus):
        self._effect("before reserving")
        held = sum(count for node_id, count in self.reservations.values() if node_id == node.id)
        assert held + gpus <= node.gpus, "the node has too few GPUs"
        self.reservations[name := f"group-{next(self._pids)}"] = node.id, gpus
        self._effect("after reserving")
        return name

    def release_gpus(self, reservation):
        self._effect("before releasing")
        self.reservations.pop(reservation, None)
        self._effect("after releasing")

    def spawn(self, kind, deployment, *arguments, node_id, max_concurrency, reservation=None):
        self._effect("before spawning")
        assert reservation is None or reservation in self.reservations
        pretend, processes = {
            WorkerHost: (Worker, self.workers),
            StageProcessHost: (Stage, self.stages),
            RouterHost: (Router, self.routers),
        }.get(kind, (Process, self.trials))
        processes.append(process := pretend(self, next(self._pids), node_id, deployment))
        self._effect("after spawning")
        return process

    @property
    def living(self):
        return [worker for worker in self.workers if worker.alive]

    @property
    def router(self):
        """The newest one that listens."""
        return [each for each in self.routers if each.views][-1]

    @property
    def view(self):
        return self.router.view

    @property
    def members(self):
        return [(member.id, member.restarts) for member in self.view.members if member.address]

    def assert_in_order(self):
        """The routers know of exactly the processes that live, and no GPU is held for another."""
        view = self.view
        assert view.controller.epoch == self.epoch
        assert sorted(member.pid for member in view.members) == [worker.pid for worker in self.living]
        assert sorted(router.pid for router in view.routers) == [each.pid for each in self.routers if each.alive]
        assert not any(member.draining for member in view.members)
        assert not any(trial.alive for trial in self.trials)
        stages = [stage for worker in self.living for stage in worker.stages]
        assert {stage for stage in self.stages if stage.alive} == set(stages)
        listed = [stage.pid for member in view.members for stage in member.stages[:-1]]
        assert sorted(listed) == sorted(stage.pid for stage in stages)
        assert len(self.reservations) == (len(self.living + stages) if self._nodes[0][3] else 0)
