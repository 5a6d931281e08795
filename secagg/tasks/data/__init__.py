"""From a utility's export to readings on a regular grid.

The stages are `files`, `table`, `columns` and `stamps`, `layouts`, and `regular`.
"""
