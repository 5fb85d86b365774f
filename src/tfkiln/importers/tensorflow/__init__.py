"""Reads SavedModels, MetaGraphs and GraphDefs."""
