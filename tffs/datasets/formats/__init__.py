"""Dataset formats: from bytes to samples, and back. Nothing here makes a request."""
