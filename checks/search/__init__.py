"""The search for small instances that break a claim."""
