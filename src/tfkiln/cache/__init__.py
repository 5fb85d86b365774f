"""Keeps compiled models on disk, so that a new process need neither import a model nor load the compiler."""

from tfkiln.cache.compiler import compile, knows

__all__ = ["compile", "knows"]
