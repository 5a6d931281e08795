"""Signed, hash-chained ledgers: their entries, their store and their export."""
