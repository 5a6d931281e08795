"""Whole federations on one machine: simulation and the demo."""
