"""Writing files whole, locking folders, and running users' Python files."""
