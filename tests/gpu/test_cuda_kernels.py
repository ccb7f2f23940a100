from tests.baton.engine.torch import test_cuda_kernels
from tests.support.gpus import reused

globals().update(reused(test_cuda_kernels))
