"""The control loop's decisions. Each module moves one part of the cluster towards the desired state.

Each has a class whose `advance` the loop calls once in a turn. It looks at the journal and at what the processes last
reported, makes the moves that are possible now, and ends the changes that have succeeded or cannot. It never waits.
"""

from collections.abc import Callable
from dataclasses import dataclass

from baton.deploy.control.journal import Deployments, Journal
from baton.deploy.control.processes.routers import RouterSet
from baton.deploy.control.processes.runtime import Runtime
from baton.deploy.control.processes.workers import WorkerSet
from baton.deploy.control.store import Store


@dataclass(frozen=True)
class Cluster:
    """All that the moves act on."""

    journal: Journal
    deployments: Deployments
    runtime: Runtime
    store: Store
    workers: WorkerSet
    routers: RouterSet
    wake: Callable[[], None]  # has the loop take another turn
