"""Proven ranges for the draws of a claim. docs/claims.md has the argument."""
