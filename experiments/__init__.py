"""Numerical studies and benchmarks, written with adasto's public names only."""
