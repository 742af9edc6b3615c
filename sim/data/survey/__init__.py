"""Finding out, privately, what a config leaves undeclared. docs/privacy.md has the argument."""
