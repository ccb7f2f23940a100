"""Give a transformers model Baton's arithmetic, so that a trainer's logprobs equal the sampler's bit for bit.

The model's forward pass, in `modules.py`, becomes a chain of `operations.py`: one for each branch of the model's
description, then the last norm and the head. An operation's forward pass is the worker's own code for that part, which
`cpu.py` and `gpu.py` run on the trainer's tensors. Its backward pass is the ordinary gradient, from `formulas/`.
"""

from baton.trainers.exact.agreement import check
from baton.trainers.exact.patching import is_patched, patch
from baton.trainers.exact.scoring import logprobs, logprobs_from_logits

__all__ = ["check", "is_patched", "logprobs", "logprobs_from_logits", "patch"]
