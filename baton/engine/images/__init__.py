"""How a worker turns a request's tiles into what its runner reads.

    engine's thread                    event loop                        encoder's thread
    prompt.py ── the tiles it wants ─▶ feed.py ─▶ encoding.py ─ pixels ─▶ ImageEncoder
              ◀──── embeddings ───────            cache.py, turns.py

A prompt wants only the tiles that lie just ahead of its computed tokens, so a tile whose KV is cached costs nothing.
The scheduler computes a prompt up to the first tile that has not come, and the loop never waits for one.
"""
