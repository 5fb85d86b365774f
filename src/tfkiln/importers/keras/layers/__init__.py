"""What each of Keras's layers, and each function on its tensors, computes. `definitions.defines` explains the form."""
