"""Clipping, noise, accounting and budgets."""
