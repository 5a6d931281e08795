"""Which windows make up each contribution, and how many contributions one unit's rows can touch.

One reading falls into many windows, so counting a window as a record understates the loss.

- A customer's windows are one contribution.
- A row touches every window that holds it, and each window is a contribution. Without the row
  there is a gap, and all of them are gone.
- A block of time is the contribution of the windows whose target is in it. Its rows also feed the
  next blocks' windows. A contribution counts only if every block that it looks back into has
  readings, so without a block's rows all the contributions that they touch are gone, not changed.
"""

import numpy as np
from numpy.typing import NDArray

from secagg.protocol.terms import CUSTOMER, ROW
from secagg.tasks.data.settings import seconds_in
from secagg.tasks.readings import Readings
from secagg.tasks.settings import ForecastSettings
from secagg.tasks.windows import Windows

NOBODY = -1


def reach(unit: str, task: ForecastSettings, step: int) -> int:
    if unit == CUSTOMER:
        return 1
    block = step if unit == ROW else seconds_in(unit)
    return 1 + -(-task.lookback(step) * step // block)


def contribution_of(
    windows: Windows, readings: Readings, unit: str, task: ForecastSettings
) -> NDArray[np.int64]:
    """For each of one site's windows, its contribution's index, or `NOBODY`."""
    if unit == ROW:
        return np.arange(len(windows.time))
    keys, counted = windows.meter, np.ones(len(windows.time), bool)
    if unit != CUSTOMER:
        block = seconds_in(unit)
        columns = np.flatnonzero(~np.isnan(readings.values).all(axis=0))
        present = np.unique((readings.start - readings.origin + columns * readings.step) // block)
        keys = (windows.time - readings.origin) // block
        for earlier in range(1, reach(unit, task, readings.step)):
            counted &= np.isin(keys - earlier, present)
    owners = np.full(len(keys), NOBODY)
    owners[counted] = np.unique(keys[counted], return_inverse=True)[1]
    return owners
