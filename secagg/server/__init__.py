"""Rounds, grouping, trimming and the server optimiser."""
