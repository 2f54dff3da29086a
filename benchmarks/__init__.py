"""Benchmarks: `make bench`, or `python -m benchmarks --help` for a part of them."""
