"""Rollouts for TRL's `GRPOTrainer`: `GRPOTrainer(..., rollout_func=Rollouts(llm.grpc_address))`.

`rollouts.py` keeps the cluster's weights current, and samples. `loss.py` gives the loss its logprobs, and logs the gap.
`settings.py` reads the trainer's settings. TRL has no public hook for a turn after a tool, or for the logprobs of its
loss, so the first two replace private methods of the one trainer that calls them.
"""

from baton.trainers.rollouts import ADAPTER_NAME
from baton.trainers.trl.loss import GAP_METRIC
from baton.trainers.trl.rollouts import Rollouts

__all__ = ["ADAPTER_NAME", "GAP_METRIC", "Rollouts"]
