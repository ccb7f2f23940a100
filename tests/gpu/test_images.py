from tests.integration.answers import test_torch_level_images
from tests.support.gpus import reused

globals().update(reused(test_torch_level_images))
