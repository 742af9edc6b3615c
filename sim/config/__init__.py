"""The keys of a config, and reading them."""
