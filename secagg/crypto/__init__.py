"""CKKS, key sharing, sealed and signed messages, and randomness. No I/O."""
