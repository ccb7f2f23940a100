"""A worker whose layers are divided into stages, each in a process of its own."""
