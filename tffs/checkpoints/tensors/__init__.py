"""Where a tensor's bytes lie in a file, and how many tensors are read in few requests."""
