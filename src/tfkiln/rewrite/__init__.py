"""Patterns, the driver that applies rewrites, and the pass manager."""
