"""The matrix that correlates a run's noise across rounds, and its choice. None imports torch."""
