"""A rolling restart. It replaces the workers, then the routers, and last the controller, one process at a time.

`resizing.py` replaces the workers, since that is a matter of which workers join and leave. This file does the rest.
"""

import logging
from dataclasses import replace

from baton.deploy.control.changes import RollingRestart
from baton.deploy.control.journal import RouterStage
from baton.deploy.control.moves import Cluster
from baton.deploy.control.moves.resizing import Resizer
from baton.transport.members import Restart

logger = logging.getLogger(__name__)


class Restarter:
    def __init__(self, cluster: Cluster, resizer: Resizer) -> None:
        self._journal = cluster.journal
        self._deployments = cluster.deployments
        self._runtime = cluster.runtime
        self._routers = cluster.routers
        self._resizer = resizer
        self.is_controller_due = False  # all other processes are new, so the loop ends this one after its turn

    def advance(self) -> None:
        """The controller goes last, once the other processes have shown that the new code starts."""
        restart = self._journal.under_way(RollingRestart)
        if restart is None or self._resizer.outdated or not self._resizer.has_desired_counts:
            return
        if not self._routers.replace_next(restart):
            return
        if self._runtime.epoch == restart.epoch:
            self.is_controller_due = True
        else:
            self._journal.finish(restart)
            logger.info("every process has been replaced")

    @property
    def status(self) -> Restart:
        """Describe the latest restart, with its progress if it is under way."""
        status = self._journal.latest_restart
        if status.state != "running":
            return status
        outdated = self._resizer.outdated
        old_routers = [each.record for each in self._routers.all if each.record.restart_number != status.number]
        finishing = [worker.id for worker in outdated if worker.record.is_draining]
        finishing += [record.id for record in old_routers if record.stage is RouterStage.LEAVING]
        if outdated or not self._resizer.has_desired_counts:
            num_new = sum(worker not in outdated for worker in self._resizer.staying)
            progress = f"{num_new} of {sum(self._journal.desired.counts.values())} workers are new"
        elif old_routers:
            num_new = sum(router.record.restart_number == status.number for router in self._routers.up)
            progress = f"{num_new} of {self._deployments.first.config.routers} routers are new"
        else:
            progress = "replacing the controller"
        if finishing:
            progress += f"; waiting for the requests on the old {' and '.join(finishing)}"
        return replace(status, progress=progress)
