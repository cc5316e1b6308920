"""Benchmarks for asv. See docs/benchmarking.md."""
