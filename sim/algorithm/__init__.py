"""The algorithm as a value, and the one round that runs it. It knows no file, config or model."""
