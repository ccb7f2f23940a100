from tests.baton.engine.torch import test_tuning
from tests.support.gpus import reused

globals().update(reused(test_tuning))
