"""Ops that usually surround a served model. Their arithmetic becomes core, and the rest is left to the host."""
