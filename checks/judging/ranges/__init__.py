"""Proven ranges for the draws of a claim. docs/statistics.md has the argument."""
