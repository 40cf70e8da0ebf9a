"""Sizes a cache from a trace of real reads: `python -m benchmarks.sizing --help`."""
