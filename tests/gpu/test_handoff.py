from tests.integration.answers import test_handoff
from tests.support.gpus import reused

globals().update(reused(test_handoff, without=["test_shared_memory_that_was_let_go_during_the_copy_does_not_count"]))
