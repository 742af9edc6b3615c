"""Worked examples: an instance written out so that a reader can recompute both sides."""
