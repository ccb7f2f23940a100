"""The intake turns what a client sends into requests. Both front doors use it."""
