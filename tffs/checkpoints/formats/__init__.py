"""Checkpoint formats: from bytes to descriptions, and back. Nothing here makes a request."""
