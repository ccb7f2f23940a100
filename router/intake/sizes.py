"""Former names, until their last importers have moved."""

from baton.concurrency import run_sized
from baton.router.intake.intake import UnreadBytes

__all__ = ["UnreadBytes", "run_sized"]
