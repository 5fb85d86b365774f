"""A function for each flag of `tf-opt`. Its docstring is its entry in the manual."""
