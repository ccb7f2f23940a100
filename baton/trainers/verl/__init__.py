"""Baton as verl's rollout backend: set `VERL_USE_EXTERNAL_MODULES=baton.trainers.verl` and `rollout.name=baton`.

`backend.py` has the classes that verl calls, and `actor.py` gives verl's actor Baton's arithmetic. `settings.py` reads
verl's options and `sampler.py` makes the rollouts. Those two also work where verl is not installed.
"""

from importlib.util import find_spec
from typing import Any

NAME = "baton"


def _load_replica_class() -> Any:
    from baton.trainers.verl.backend import BatonReplica

    return BatonReplica


def _register() -> None:
    from verl.workers.rollout import base, replica

    base._ROLLOUT_REGISTRY[NAME, "async"] = f"{__name__}.backend.BatonRollout"  # verl has no function that adds one
    replica.RolloutReplicaRegistry.register(NAME, _load_replica_class)


if find_spec("verl"):
    _register()
