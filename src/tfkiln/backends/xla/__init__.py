"""Core as StableHLO: run by XLA through JAX (`executable`), or written to a file (`export`), which needs no JAX."""

from tfkiln.backends.xla.export import write_stablehlo

__all__ = ["write_stablehlo"]
