"""The secagg command."""
