"""Each paper's formulas."""
