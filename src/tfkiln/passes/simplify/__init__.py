"""Passes that make a function smaller or cheaper without changing its loops."""
