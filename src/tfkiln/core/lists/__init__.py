"""Lists. They exist only while a function is being built: the finished IR has only the tensors that they consist of."""
