"""Measures models by their errors, their lists and their groups, and compares runs."""
