"""Reads MLIR text as a model."""
