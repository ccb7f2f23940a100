"""How KV leaves one worker's pools and enters another's. Start with `transfer.py`. Each kind of pool has a mover.

Blocks that cross a socket are framed by `ctx_worker/service.py` and read by `baton/worker/fetch.py`.
"""
