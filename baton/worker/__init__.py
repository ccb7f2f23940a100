"""What both kinds of worker stand on: the backend's interface, its lifetime and its health."""
