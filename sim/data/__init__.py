"""From a user's rows to clients. docs/data.md gives the rules."""
