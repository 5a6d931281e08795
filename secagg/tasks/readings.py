"""Meters' readings on one regular time grid."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Readings:
    meters: list[str]
    # A row for each meter and a column for each step. A gap is NaN.
    values: NDArray[np.float64]
    steps_per_day: int
    # The first step that is held out for testing.
    test_from: int
    unit: str
    # Where the readings came from, for reports.
    source: str
