"""Attacks that bound a mechanism's ε from below."""
