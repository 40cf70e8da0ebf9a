"""Benchmarks of tffs beside other S3 clients. Run `python -m benchmarks --help`."""
