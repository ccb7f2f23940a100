from tests.baton.engine.torch import test_private
from tests.support.gpus import reused

globals().update(reused(test_private))
