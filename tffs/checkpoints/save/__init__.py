"""From a state or tensors to files in a store."""
