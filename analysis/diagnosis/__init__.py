"""What theory predicts for a run, and what holds the run back."""
