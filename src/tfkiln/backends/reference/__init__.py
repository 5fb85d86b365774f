"""Runs core with NumPy, one op at a time. It defines the right answer for the other back ends."""
