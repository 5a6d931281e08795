"""Adaptive clipping (Andrew et al., 2021): the clip norm follows the median of what is clipped.

Each contribution carries one more value: a vote of +1 if it was within the norm, and -1 if not.
Contribution and vote share one unit of norm, so the vote is noised and charged with the rest.
"""

import math

VOTE_SHARE = math.sqrt(0.05)
UPDATE_SHARE = math.sqrt(0.95)
_FURTHEST = 20.0


def clip_factor(log_factor: float) -> float:
    """The server sets this value, so it is bounded. It scales no noise."""
    return math.exp(min(max(log_factor, -_FURTHEST), _FURTHEST)) if math.isfinite(log_factor) else 1


def log_step(mean_vote: float, rate: float) -> float:
    """The geometric update toward the median. Noise can push the mean vote past its range."""
    return -rate * min(max(mean_vote, -1), 1) / 2


def rate_at(step: int) -> float:
    """Quick at first, to leave a bad start behind; then slow, to average the noise."""
    return 1 / math.sqrt(step)
