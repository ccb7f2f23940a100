"""The generation worker: it judges handoffs, fetches their KV and decodes."""
