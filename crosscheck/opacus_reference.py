"""Opacus's epsilons, in an environment of its own: CASES_JSON in, JSON out."""

import json
import sys
from pathlib import Path

from opacus.accountants import PRVAccountant


def epsilon(rate, noise_multiplier, steps, delta):
    accountant = PRVAccountant()
    accountant.history = [(noise_multiplier, rate, steps)]
    return accountant.get_epsilon(delta, eps_error=0.01)


if __name__ == "__main__":
    print(
        json.dumps(
            [epsilon(*case) for case in json.loads(Path(sys.argv[1]).read_text())["epsilon"]]
        )
    )
