"""Core as StableHLO: run by XLA through JAX (`executable`), or written to a file (`export`), which needs no JAX."""
