"""Forecast errors, in the data's own unit. A figure that is undefined is None."""

import numpy as np
from numpy.typing import NDArray

Metrics = dict[str, float | None]


def forecast_metrics(forecast: NDArray[np.float64], truth: NDArray[np.float64]) -> Metrics:
    if len(truth) == 0:
        return {"mae": None, "r2": None}
    errors, constant = forecast - truth, truth.min() == truth.max()
    return {
        "mae": float(np.abs(errors).mean()),
        "r2": None if constant else float(1 - np.square(errors).mean() / truth.var()),
    }
