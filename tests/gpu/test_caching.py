from tests.integration.answers import test_caching
from tests.support.gpus import reused

globals().update(reused(test_caching))
