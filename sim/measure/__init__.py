"""What is measured as the rounds pass."""
