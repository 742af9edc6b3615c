"""Holding the exact prediction for quadratics against many replicates."""
