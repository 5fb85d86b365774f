"""Writes a model as MLIR text."""
