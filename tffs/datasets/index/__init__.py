"""Where each sample of a file lies: found by one scan, stored, and shared between processes."""
