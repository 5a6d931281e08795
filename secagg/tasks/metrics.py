"""Forecast errors, in the data's own unit. A figure that is undefined is None."""

import math

import numpy as np
from numpy.typing import NDArray

Metrics = dict[str, float | None]


def forecast_metrics(forecast: NDArray[np.float64], truth: NDArray[np.float64]) -> Metrics:
    if len(truth) == 0:
        return dict.fromkeys(("mae", "mse", "rmse", "median_ae", "r2"))
    sizes, constant = np.abs(forecast - truth), truth.min() == truth.max()
    mse = float(np.square(sizes).mean())
    figures = {
        "mae": float(sizes.mean()),
        "mse": mse,
        "rmse": math.sqrt(mse),
        "median_ae": float(np.median(sizes)),
        "r2": math.nan if constant else 1 - mse / float(truth.var()),
    }
    return {name: value if math.isfinite(value) else None for name, value in figures.items()}
