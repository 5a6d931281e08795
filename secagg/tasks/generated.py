"""Made-up household loads for the demo. They describe no real meter."""

import numpy as np

from secagg.tasks.readings import Readings

_HOURS, _TEST_FROM = 6 * 7 * 24, 5 * 7 * 24


def generated_households(count: int) -> Readings:
    """Morning and evening peaks, slow swings such as weather brings, and appliances at random.

    The seed is fixed, so that each of the demo's processes sees the same data.
    """
    rng, hours = np.random.default_rng(0), np.arange(_HOURS)

    def each(low: float, high: float) -> np.ndarray:
        return rng.uniform(low, high, (count, 1))

    def peak(at: np.ndarray, width: float) -> np.ndarray:
        return np.exp(-(((hours % 24 - at) / width) ** 2))  # type: ignore[no-any-return]

    habit = 0.3 + each(0.4, 1.2) * peak(each(6, 8), 1.1) + each(0.8, 2) * peak(each(17, 20), 1.6)
    swing = rng.normal(0, 0.08, (count, _HOURS))
    for hour in hours[1:]:
        swing[:, hour] += 0.96 * swing[:, hour - 1]
    appliances = rng.exponential(0.5, swing.shape) * (rng.random(swing.shape) < 0.06)
    kwh = each(0.5, 2) * (habit * np.exp(rng.normal(0, 0.08, swing.shape)) + 0.4 * np.exp(swing))
    return Readings(
        meters=[f"generated-{number:02}" for number in range(1, count + 1)],
        values=(kwh + appliances).round(3),
        step=3600,
        test_from=_TEST_FROM,
        unit="kWh",
        source="generated meter readings, not real ones",
    )
