"""How a router turns a chat's images into tiles. `reader.py` has the path, and `baton/images/` does the decoding."""
