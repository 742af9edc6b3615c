"""The objectives with known constants, and the way from a config to its problem."""
