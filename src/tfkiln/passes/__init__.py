"""Passes over core, and structural passes that work on any vocabulary."""
