"""Reading a long table of meter readings: a row for each meter and step."""

from pathlib import Path

import numpy as np
import pandas as pd

from secagg.errors import InputError
from secagg.tasks.readings import Readings
from secagg.tasks.settings import DataSettings

_MOST_CELLS = 100_000_000


def read_meters(path: Path, settings: DataSettings) -> Readings:
    meter, time, value = settings.meter, settings.time, settings.value
    try:
        table = pd.read_csv(
            path, usecols=[meter, time, value], dtype={meter: str, time: "int64", value: float}
        )
        if table.empty or table[meter].isna().any() or np.isinf(table[value]).any():
            raise ValueError("it is empty, or holds a row with no meter or an infinite reading")
        first, last = int(table[time].min()), int(table[time].max())
        if (last - first + 1) * table[meter].nunique() > _MOST_CELLS:
            raise ValueError(f"meters times steps is past the limit of {_MOST_CELLS:,}")
        wide = table.pivot(index=meter, columns=time, values=value)
    except (OSError, EOFError, ValueError, OverflowError) as error:
        raise InputError(f"cannot read {path}: {error}") from None
    values = wide.reindex(columns=range(first, last + 1)).to_numpy()
    if settings.test_from is None:
        test_from = round(values.shape[1] * (1 - settings.test_fraction))
    else:
        test_from = max(settings.test_from - first, 0)
    return Readings(
        list(wide.index), values, settings.steps_per_day, test_from, settings.unit, path.name
    )
