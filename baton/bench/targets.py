"""The old name of `run.py`."""

from baton.bench.run import Record as Record
