"""The only sources of secrets and noise. Neither takes a seed."""

import secrets

import numpy as np
from numpy.typing import NDArray
from randomgen import AESCounter

SEED_BYTES = 32


def fresh_seed() -> bytes:
    return secrets.token_bytes(SEED_BYTES)


def fresh_generator() -> np.random.Generator:
    """AES in counter mode under a new key from the operating system.

    Make one for each use and keep none: a kept generator would repeat itself after a fork.
    """
    return np.random.Generator(AESCounter(key=secrets.randbits(128)))


def rounded_gaussian(
    generator: np.random.Generator, deviation: float, size: int
) -> NDArray[np.int64]:
    """Whole-number noise, which leaves no floating-point gaps to read (Mironov, 2012)."""
    draws = generator.standard_normal(size)
    draws *= deviation
    return np.rint(draws, out=draws).astype(np.int64)
