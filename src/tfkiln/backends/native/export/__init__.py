"""Writes a model as a C library that needs nothing of tfkiln."""
