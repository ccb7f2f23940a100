"""How a command line, Baton's or vLLM's, becomes a cluster's checked settings."""
