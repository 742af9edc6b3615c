"""The largest lhs/rhs of a claim, how it grows with a setting, and what that says of an O(·)."""
