"""Forecasting windows: a week of one meter's readings, and the reading that follows it.

The model predicts how far the next reading lies from its usual value, the median at that time of
day over the week. Inputs and target are divided by the week's own mean. Nothing is fitted to the
training data, so a household whose level rises tenfold looks the same to the model.
"""

import logging
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from secagg.errors import InputError
from secagg.tasks.readings import Readings

_log = logging.getLogger(__name__)
DAYS = 7
FEATURES = DAYS + 2 + 2


@dataclass(frozen=True)
class Windows:
    """Every client's windows, one client after another."""

    counts: NDArray[np.int64]
    features: NDArray[np.float32]
    # forecast = usual + scale * the model's output
    usual: NDArray[np.float64]
    scale: NDArray[np.float64]
    truth: NDArray[np.float64]
    last_value: NDArray[np.float64]
    day_before: NDArray[np.float64]

    @classmethod
    def cut(cls, values: NDArray[np.float64], steps_per_day: int, targets: slice) -> Self:
        """The windows, free of gaps, whose reading to predict lies within `targets`."""
        parts = [_of_meter(row, steps_per_day, targets) for row in values]
        counts = np.array([len(part[0]) for part in parts])
        return cls(counts, *map(np.concatenate, zip(*parts, strict=True)))

    @property
    def starts(self) -> NDArray[np.int64]:
        return np.cumsum(self.counts) - self.counts

    def forecast(self, outputs: NDArray[np.float32]) -> NDArray[np.float64]:
        return self.usual + self.scale * outputs


def split_windows(readings: Readings) -> tuple[Windows, Windows]:
    """Training and test windows. No test reading is an input or a target in training."""
    values, day, boundary = readings.values, readings.steps_per_day, readings.test_from
    train = Windows.cut(values, day, slice(0, boundary))
    test = Windows.cut(values, day, slice(boundary, None))
    for windows, part in ((train, "training"), (test, "test")):
        if not windows.counts.any():
            raise InputError(
                f"{readings.source} has no {part} window: a forecast needs {DAYS * day + 1} "
                f"readings in a row from one meter. The data has {values.shape[1]} steps, and "
                f"testing starts after {boundary} (data.test_from or data.test_fraction)"
            )
    if idle := np.count_nonzero(train.counts == 0):
        _log.warning("Warning: %d client(s) have no training window, and send only noise.", idle)
    return train, test


def _of_meter(
    row: NDArray[np.float64], day: int, targets: slice
) -> tuple[NDArray[np.generic], ...]:
    week = DAYS * day
    at = np.arange(len(row))[targets]
    at = at[at >= week]
    gaps = np.concatenate([[0], np.cumsum(np.isnan(row))])
    at = at[gaps[at + 1] == gaps[at - week]]
    # Each window is added up by itself. A running total would carry one huge reading's rounding
    # error into every later window.
    weeks = sliding_window_view(np.abs(np.pad(row, (week, 0))), week)
    scale = weeks.mean(axis=1)[at]

    same_time = row[at[:, None] - day * np.arange(1, DAYS + 1)]
    usual = np.median(same_time, axis=1)
    recent = row[at[:, None] - np.arange(1, 3)]
    # How unusual the last two readings were, against the six days before each.
    lags = np.arange(1, 3)[:, None] + day * np.arange(1, DAYS)
    surprise = recent - np.median(row[at[:, None, None] - np.minimum(lags, week)], axis=2)
    offsets = np.hstack([same_time - usual[:, None], recent - usual[:, None], surprise])
    features = offsets / np.where(scale > 0, scale, 1)[:, None]
    return features.astype(np.float32), usual, scale, row[at], recent[:, 0], same_time[:, 0]
