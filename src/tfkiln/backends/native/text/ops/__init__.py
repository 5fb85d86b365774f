"""How each TensorFlow op on strings becomes calls of the C kernels. A module here has a `.c` file of the same name."""
