"""A cluster on a simulated clock, with the router's own admission and placement and the controller's autoscaler."""

from collections import deque
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import count
from statistics import fmean
from typing import NamedTuple

from baton.bench.run import Record
from baton.bench.workloads import Item, Workload
from baton.config import ROLES, ClusterConfig, EngineConfig, Role
from baton.deploy.control.autoscaler import INTERVAL_S, Autoscaler, Decision
from baton.deploy.planning.profile import Profile, StepLoad, WorkerProfile, profiled_options, seconds_at
from baton.deploy.planning.worker import Clock, Machine, SimulatedWorker
from baton.engine.core.scheduler import Reservation, SequenceGroup
from baton.engine.core.tables import Sequence
from baton.errors import InvalidRequestError
from baton.params import SamplingParams
from baton.requests.builder import Request
from baton.router.scheduling import Admission, Ticket
from baton.transport.members import Member

START_S = 60  # from the decision to add a worker until it serves
_BLOCKS_PER_REQUEST = 32
_HOST_BYTES_PER_S = {"cpu": 3e9, "cuda": 50e9}  # between the pools of one machine


class Setup(NamedTuple):
    context: int
    generation: int
    context_degree: int = 1
    generation_degree: int = 1

    def degree_of(self, role: Role) -> int:
        return self.context_degree if role == "context" else self.generation_degree


@dataclass(frozen=True)
class Scenario:
    """All but the numbers of workers."""

    profile: Profile
    config: ClusterConfig
    workload: Workload
    budget: int  # GPUs or cores
    link_bytes_per_s: float = 1e9
    repeats_prefixes: bool = False  # else nothing is cached, which saves hashing

    @property
    def shares_cores(self) -> bool:
        """Or else each worker has GPUs or a machine of its own."""
        return self.profile.device == "cpu" and self.budget == self.profile.machine_size

    @property
    def num_stages(self) -> int:
        """Each worker has so many, and each stage has the GPUs of the worker's degree."""
        return self.config.engine.pipeline_parallel_size

    def coarsened(self) -> "Scenario":
        """Most of a replay's time goes into single blocks. Larger ones cost a pool a few percent of its room."""
        if self.repeats_prefixes:
            return self
        mean_length = fmean(len(item.prompt_ids) + item.output_len for item in self.workload.items)
        return replace(self, profile=self.profile.with_larger_blocks(int(mean_length / _BLOCKS_PER_REQUEST)))

    def engine_of(self, role: Role) -> EngineConfig:
        given = self.config.engine_of(role)
        is_caching = given.enable_prefix_caching and self.repeats_prefixes
        return EngineConfig(**profiled_options(given), device=self.profile.device, enable_prefix_caching=is_caching)


class Simulation:
    """It replays its workload once. `records` then holds each request's first and last token."""

    def __init__(self, scenario: Scenario, setup: Setup, autoscales: bool = False) -> None:
        self.scenario = scenario = scenario.coarsened()
        self.clock = Clock()
        self.records: list[Record] = []
        self.decisions: list[tuple[float, Decision]] = []
        self.worker_s = 0.0  # also while workers start and drain
        self.engines = {role: scenario.engine_of(role) for role in ROLES}
        self._setup = setup
        self._may_switch = scenario.config.roles_are_alike and setup.context_degree == setup.generation_degree
        self._num_sharing = setup.context + setup.generation if scenario.shares_cores else 1
        self._shared_machine = Machine(self._shared_step_s)
        self._workers: list[SimulatedWorker] = []
        self._pids = count()
        self._num_gpus = 0
        self._num_starting = 0
        longest = min(each.max_model_len for each in scenario.profile.workers.values())
        self._admission = Admission[SimulatedWorker](scenario.config.router, scenario.config.engine.block_size, longest)
        self._admission.workers = self._workers
        self._queue: deque[_Call] = deque()
        self._unsent: deque[Item] = deque()  # for want of a free client
        self._num_open = 0
        self._num_left = len(scenario.workload.items)
        for role, size in zip(ROLES, setup, strict=False):
            self._add_workers(role, size)
        self._check_lengths()
        for item in scenario.workload.items:
            self.clock.after(item.start_s, partial(self._offer, item))
        if autoscales:
            self.clock.after(INTERVAL_S, partial(self._autoscale, Autoscaler()))
        self.clock.run()

    def profile_of(self, role: Role) -> WorkerProfile:
        profiles = self.scenario.profile.workers
        if self.scenario.profile.device == "cuda":
            return profiles[self._setup.degree_of(role)]
        return profiles[min((key for key in profiles if key >= self._num_sharing), default=max(profiles))]

    def end(self, ticket: Ticket[SimulatedWorker] | None) -> None:
        """End a request."""
        self._num_open -= 1
        self._num_left -= 1
        if ticket:
            self._admission.release(ticket)
            self._dispatch()
        self.clock.after(0, self._send)

    def _check_lengths(self) -> None:
        longest = self.scenario.workload.longest
        if longest > (limit := min(self.profile_of(worker.role).max_model_len for worker in self._workers)):
            raise InvalidRequestError(f"the load has a request of {longest} tokens, and a worker takes {limit}")

    def _shared_step_s(self, batch: StepLoad, num_busy: int) -> float:
        profile = self.scenario.profile
        num_sharing = num_busy if profile.lends_cores else self._num_sharing
        if num_sharing in profile.workers:
            return profile.workers[num_sharing].step_s(batch)
        return seconds_at(
            tuple((key, each.step_s(batch)) for key, each in sorted(profile.workers.items())), num_sharing
        )

    def _add_workers(self, role: Role, num_workers: int) -> None:
        scenario = self.scenario
        times = self.profile_of(role)
        engine = self.engines[role]
        for _ in range(num_workers):
            pid = next(self._pids)
            if scenario.shares_cores:
                host, machine = 0, self._shared_machine
            else:
                host = self._num_gpus // scenario.profile.machine_size if engine.device == "cuda" else pid
                machine = Machine(lambda batch, _: times.step_s(batch))
            self._num_gpus += self._setup.degree_of(role) * scenario.num_stages
            member = Member(str(pid), role, pid, "", engine.max_batch_size)
            self._workers.append(SimulatedWorker(member, str(host), self.clock, machine, times.caches, engine))

    def _offer(self, item: Item) -> None:
        self._unsent.append(item)
        self._send()

    def _send(self) -> None:
        while self._unsent and self._num_open != self.scenario.workload.concurrency:
            self._num_open += 1
            call = _Call(self, len(self.records), self._unsent.popleft())
            self.records.append(call.record)
            self.clock.after(self.profile_of("generation").request_s, partial(self._arrive, call))

    def _arrive(self, call: "_Call") -> None:
        self._queue.append(call)
        if len(self._queue) == 1:
            self._dispatch()
        if len(self._queue) > self.scenario.config.routers * self.scenario.config.router.max_queued_requests:
            self._queue.pop().record.error = "the router's queue is full"
            self.end(None)

    def _dispatch(self) -> None:
        while self._queue and (ticket := self._admission.reserve(self._queue[0].request)):
            self._queue.popleft().start(ticket)

    def _autoscale(self, autoscaler: Autoscaler) -> None:
        """As the controller, it makes one change at a time."""
        self.worker_s += INTERVAL_S * (len(self._workers) + self._num_starting)
        self._workers[:] = [worker for worker in self._workers if worker.ready or not worker.is_empty]
        if not self._num_starting and all(worker.ready for worker in self._workers):
            limits = self.scenario.config.autoscaling
            status = {"queued": len(self._queue), "workers": [worker.status() for worker in self._workers]}
            if decision := autoscaler.decide(self.clock.now, status, limits, self._may_switch):
                self.decisions.append((self.clock.now, decision))
                self._resize(decision.counts)
        if self._num_left:
            self.clock.after(INTERVAL_S, partial(self._autoscale, autoscaler))

    def _resize(self, counts: dict[Role, int]) -> None:
        present = {role: [worker for worker in self._workers if worker.role == role] for role in ROLES}
        surplus = [worker for role in ROLES for worker in present[role][counts[role] :]]
        missing = [role for role in ROLES for _ in range(counts[role] - len(present[role]))]
        while surplus and missing:
            surplus.pop().role = missing.pop()
        for worker in surplus:
            worker.ready = False
        for role in missing:
            self._num_starting += 1
            self.clock.after(START_S, partial(self._started, role))
        self._dispatch()

    def _started(self, role: Role) -> None:
        self._num_starting -= 1
        self._add_workers(role, 1)
        self._dispatch()


@cache
def _params(max_tokens: int) -> SamplingParams:
    return SamplingParams(max_tokens=max_tokens)


class _Call:
    """The life of a request, as `router/flight.py` leads it."""

    def __init__(self, simulation: Simulation, number: int, item: Item) -> None:
        self._simulation = simulation
        self._clock = simulation.clock
        self._number = number
        self.length = len(item.prompt_ids) + item.output_len
        self.request = Request("", item.prompt_ids, _params(item.output_len))
        self.record = Record(self._clock.now, len(item.prompt_ids), output_tokens=item.output_len)
        self._leased: SequenceGroup | None = None  # on the context worker

    def start(self, ticket: Ticket[SimulatedWorker]) -> None:
        self._ticket = ticket
        self._route = ticket.route
        self._context = ticket.route.context
        self._generation = ticket.route.generation
        group = SequenceGroup(self._number, self.request.prompt_ids, [], num_to_import=ticket.route.num_prefix_tokens)
        (self._context or self._generation).submit(group, self)

    def prompt_read(self, worker: SimulatedWorker, group: SequenceGroup) -> None:
        self._note_token()
        prompt_ids = self.request.prompt_ids
        reply = Sequence([*prompt_ids, ~self._number])  # no other request has such a token
        if len(reply.token_ids) == self.length:
            worker.release(group)
            self._simulation.end(self._ticket)
        elif self._context:
            worker.lease(group)
            self._leased = group
            Admission.release_context(self._ticket)
            self._generation.submit(
                SequenceGroup(self._number, prompt_ids, [reply], num_to_import=len(prompt_ids)), self
            )
        else:
            group.sequences = [reply]
            worker.go_on(group)

    def start_import(self, worker: SimulatedWorker, reservation: Reservation) -> None:
        assert self._context
        scenario = self._simulation.scenario
        num_bytes: float = sum(
            len(each.block_ids) * scenario.profile.block_bytes[each.cache] for each in reservation.wanted
        )
        is_near = self._context.host == self._generation.host and worker.shares_memory
        speed = _HOST_BYTES_PER_S[scenario.profile.device] if is_near else scenario.link_bytes_per_s
        seconds = num_bytes / speed
        if self._route.is_early and self._leased:
            seconds = self._left_to_move_s(seconds)
        self._clock.after(seconds, partial(self._end_import, worker, reservation.group))

    def _left_to_move_s(self, whole_s: float) -> float:
        """Earlier chunks moved while later ones were computed."""
        length = self.record.input_tokens
        chunk = self._simulation.engines["context"].token_budget
        overlapped_s = seconds_at(self._simulation.profile_of("context").prompt_s, chunk) * max(length / chunk - 1, 0)
        return max(whole_s * ((length - 1) % chunk + 1) / length, whole_s - overlapped_s)

    def _end_import(self, worker: SimulatedWorker, group: SequenceGroup) -> None:
        worker.end_import(group)
        if self._context and self._leased:
            self._context.release(self._leased)

    def finish(self) -> None:
        self._note_token()
        self._simulation.end(self._ticket)

    def _note_token(self) -> None:
        self.record.arrivals_s.append(self._clock.now - self.record.sent_s)
