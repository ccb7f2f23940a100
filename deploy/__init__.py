"""The `baton` command, and the Ray actors that run a cluster."""
