"""Holding requests in an in-process router's queue."""

from contextlib import contextmanager
from dataclasses import replace

from tests.support.clusters import run


@contextmanager
def paused(cluster):
    """New requests wait, as during a weight update, until the block ends or calls the function that this yields."""

    async def follow(state):
        cluster.router.follow(replace(cluster.router.view, state=state))

    run(follow("paused"))
    try:
        yield lambda: run(follow("serving"))
    finally:
        run(follow("serving"))
