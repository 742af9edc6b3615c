"""Claims, and from a claim and its evidence to a reading."""
