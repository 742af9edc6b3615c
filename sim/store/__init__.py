"""The run folder: writing it, reading it back and going on from it."""
