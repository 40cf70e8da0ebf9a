"""From an open checkpoint to loaded values: choosing parts, and filling existing tensors."""
