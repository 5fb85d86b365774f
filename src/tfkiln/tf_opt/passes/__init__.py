"""Transformations that only the flags of `tf-opt` need."""
