"""Load for any OpenAI-compatible server or Baton's gRPC, and reports on it."""
