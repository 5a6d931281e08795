"""A cap on one client's privacy loss, across all of its runs."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from secagg.errors import Refusal
from secagg.privacy.accounting import Collusion, SpreadGaussian, epsilon_of


@dataclass(frozen=True)
class Budget:
    """A Gaussian-DP filter. `collusion` says which of the two epsilons the cap limits.

    The default trusts nobody. "stated" trusts the operator not to have invented members.
    """

    epsilon: float
    delta: float
    collusion: Collusion = "all"

    def check(self, charges: Iterable[tuple[SpreadGaussian, int]]) -> None:
        """Refuse unless these mechanisms, each for its number of rounds, fit together."""
        if self.epsilon == math.inf:
            return
        total = math.fsum(each.mu_squared(self.collusion) * rounds for each, rounds in charges)
        # The figure is left out of the reason: it would tell this server about other runs.
        if not epsilon_of(total, self.delta) <= self.epsilon:
            raise Refusal("the site's privacy budget does not cover this")
