"""One module per byte format: bytes in, descriptions out, no I/O policy."""
