"""Binding a run to its guarantee, and attacking that guarantee."""
