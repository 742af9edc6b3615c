"""The accountant."""
