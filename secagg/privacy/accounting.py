"""Epsilon from mechanisms. The client, the planner and the verifier all use this accountant.

Gaussian mechanisms compose exactly: rounds with noise multipliers z_i are together one Gaussian
mechanism with mu^2 = sum(1 / z_i^2). That holds too when each is chosen after seeing the last
(Smith and Thakurta, 2022). `dp-accounting` turns mu into epsilon. It takes a second to import, so
it is loaded on first use.
"""

import math
from decimal import ROUND_CEILING, ROUND_FLOOR, Context
from functools import cache
from typing import Literal

from secagg.crypto.signing import Record

# "stated": at most the manifest's number of colluders side with the server. "all": every other
# client and every key holder does, so only a client's own share of the noise is left.
Collusion = Literal["stated", "all"]


class SpreadGaussian(Record, frozen=True, tag_field="type", tag="spread-gaussian"):
    """One round at client level. Adjacency is a client's real update against a zero update."""

    clip_norm: float
    noise_multiplier: float
    # Each client adds 1 / honest of the variance.
    honest: int

    def mu_squared(self, collusion: Collusion) -> float:
        if self.noise_multiplier == 0:
            return math.inf
        return (self.honest if collusion == "all" else 1) / self.noise_multiplier**2

    def epsilon(self, rounds: int, delta: float, collusion: Collusion = "stated") -> float:
        return epsilon_of(rounds * self.mu_squared(collusion), delta) if rounds else 0.0


@cache
def epsilon_of(mu_squared: float, delta: float) -> float:
    if mu_squared in (0, math.inf):
        return mu_squared
    from dp_accounting import get_epsilon_gaussian

    return float(get_epsilon_gaussian(mu_squared**-0.5, delta))


def noise_multiplier_for(epsilon: float, delta: float, rounds: int) -> float:
    """The least multiplier, to six digits, for which `rounds` rounds stay within epsilon."""
    if epsilon == math.inf:
        return 0.0
    from dp_accounting import get_sigma_gaussian

    exact = get_sigma_gaussian(epsilon, delta) * math.sqrt(rounds)
    # The margin covers the tolerance of the two root searches.
    return float(Context(6, ROUND_CEILING).create_decimal_from_float(exact * (1 + 1e-8)))


def finite_or_none(epsilon: float) -> float | None:
    """For JSON, which has no infinity. None means no guarantee."""
    return epsilon if epsilon < math.inf else None


def format_epsilon(epsilon: float) -> str:
    """Four digits, rounded up, so that print never shows less than was spent."""
    if epsilon == math.inf:
        return "no guarantee"
    # Cut at twelve digits first, or a float's own error would turn 0.1 into 0.1001.
    exact = Context(12, ROUND_FLOOR).create_decimal_from_float(epsilon)
    return f"{Context(4, ROUND_CEILING).normalize(exact):f}"
