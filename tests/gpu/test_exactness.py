from tests.integration.answers import test_exactness
from tests.support.gpus import reused

globals().update(reused(test_exactness))
