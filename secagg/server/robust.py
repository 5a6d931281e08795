"""From opened group sums to one update. The server has nothing finer to look at."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from secagg.privacy.encoding import TAIL, Encoding, squared_norm


def is_plausible(total: NDArray[np.int32], clients: int, weight: float, encoding: Encoding) -> bool:
    """Whether honest members could have made this sum. A bad ciphertext opens to uniform noise.

    Gaussian noise is longer than sqrt(d) + 8 deviations with probability under exp(-32).
    """
    noise = encoding.sum_deviation(clients) * (math.sqrt(len(total)) + TAIL)
    return math.sqrt(squared_norm(total)) <= weight * encoding.clip_steps + noise


def trimmed_per_side(groups: int, trim: float) -> int:
    # The nudge keeps 0.29 * 100 from rounding down to 28.
    return min(math.floor(trim * groups + 1e-9), (groups - 1) // 2)


def trimmed_mean(
    means: Sequence[NDArray[np.float64]], weights: Sequence[float], per_side: int
) -> NDArray[np.float64]:
    """In each coordinate, drop the highest and lowest groups and take the rest's weighted mean.

    Losing a group does not lower `per_side`, as long as one mean is left to keep.
    """
    if len(means) == 1:
        return means[0]
    values, kept_weights = np.stack(means), np.array(weights)
    if cut := min(per_side, (len(means) - 1) // 2):
        kept = np.argsort(values, axis=0)[cut:-cut]
        values, kept_weights = np.take_along_axis(values, kept, axis=0), kept_weights[kept]
    return np.average(values, axis=0, weights=kept_weights)
