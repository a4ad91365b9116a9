"""Writes a ModelNew as one file that needs no fusedbn."""
