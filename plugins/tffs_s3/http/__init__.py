"""Sockets, TLS and HTTP/1.1, with no knowledge of buckets or signatures."""
