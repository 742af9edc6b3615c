"""Many runs of one config: the grid, its workers, its table, and what the table shows."""
