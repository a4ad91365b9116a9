"""Judges a model against a float64 run of its reference."""
