"""The rules for a table's columns, whatever format it came in."""
