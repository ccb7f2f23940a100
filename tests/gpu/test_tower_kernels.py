from tests.baton.engine.torch import test_tower_kernels
from tests.support.gpus import reused

globals().update(reused(test_tower_kernels))
