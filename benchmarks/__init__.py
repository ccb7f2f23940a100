"""Measurements that `baton bench` cannot take alone. docs/performance.md has the commands and the figures."""
