"""The router: front doors, placement, and one reply from the streams of two workers."""
