"""Fuses the ops that no kernel took into loop nests, and decides how each nest runs."""
