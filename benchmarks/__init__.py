"""Benchmarks, run from a source checkout."""
