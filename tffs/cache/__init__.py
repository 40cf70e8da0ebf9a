"""Caches of keys and bytes. They know nothing of URLs or plugins."""
