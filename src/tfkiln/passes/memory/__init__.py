"""Passes that lower a function's peak memory."""
