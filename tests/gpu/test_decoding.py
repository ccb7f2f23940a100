from tests.integration.answers import test_decoding
from tests.support.gpus import reused

globals().update(reused(test_decoding))
