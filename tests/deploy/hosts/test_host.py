import inspect

import pytest

from baton.deploy.hosts.router import RouterHost
from baton.deploy.hosts.stage import StageProcessHost
from baton.deploy.hosts.worker import WorkerHost


@pytest.mark.parametrize("host", [RouterHost, StageProcessHost, WorkerHost])
def test_ray_gives_a_host_threads_so_that_it_answers_checks_while_it_loads(host):
    assert inspect.getmembers(host, inspect.iscoroutinefunction) == []
