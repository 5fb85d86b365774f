"""Writes core back as `tf.*` ops, in a GraphDef or a SavedModel."""
