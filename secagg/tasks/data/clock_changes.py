"""Putting stamps on a clock that never changes: the data's own standard time."""

from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl
from numpy.typing import NDArray

from secagg.tasks.data.stamps import Seconds, Stamps
from secagg.tasks.data.table import Table

# Where the data may not choose the year whose standard time is used.
_RULES_OF = 2025


def standard_time(
    table: Table, stamps: Stamps, meters: NDArray[np.uint32]
) -> tuple[Seconds, NDArray[np.bool_]]:
    """The times, and which rows are to be left out because only other rows could date them."""
    zone, seconds, offsets = table.settings.timezone, stamps.seconds, stamps.offsets
    undated = np.zeros(len(seconds), bool)
    if stamps.axis.count or (offsets is None and zone is None):
        return seconds, undated
    if offsets is not None and not (zone and stamps.exact) and not table.settings.step:
        return seconds - offsets + offsets.min(), undated
    if not zone:
        raise table.error(0, "the stamps have offsets; with data.step, set data.timezone too")
    if offsets is not None and stamps.exact:
        utc = seconds - offsets
    else:
        utc, twice = _to_utc(table, seconds, meters, zone)
        undated[twice] = bool(table.settings.step)
    year = _RULES_OF if table.settings.step else datetime.fromtimestamp(int(utc.min()), UTC).year
    seasons = (ZoneInfo(zone).utcoffset(datetime(year, month, 15)) for month in (1, 7))
    return utc + min(
        round(offset.total_seconds()) for offset in seasons if offset is not None
    ), undated


def _to_utc(
    table: Table, seconds: Seconds, meters: NDArray[np.uint32], zone: str
) -> tuple[Seconds, NDArray[np.uint32]]:
    """Also gives the rows in a repeated hour."""
    wall = pl.Series(seconds * 1000).cast(pl.Datetime("ms"))
    early, late = (
        wall.dt.replace_time_zone(zone, ambiguous=which, non_existent="null").dt.epoch("s")
        for which in ("earliest", "latest")
    )
    if early.has_nulls():
        row = early.is_null().arg_max() or 0
        raise table.error(
            row,
            f"{wall[row]} never happened in {zone}, where clocks went forward. If the file keeps "
            "standard time all year, leave data.timezone out",
        )
    # Only the order of its rows tells which pass of the repeated hour a reading is from.
    twice = (early != late).arg_true().to_numpy()
    repeats = pl.DataFrame({"meter": meters[twice], "time": seconds[twice]})
    newest_first = np.median(np.sign(np.diff(seconds))) < 0 if len(seconds) > 1 else False
    passes = repeats.select(
        pl.struct(pl.all()).is_last_distinct()
        if newest_first
        else pl.struct(pl.all()).is_first_distinct()
    )
    second_pass = twice[~passes.to_series().to_numpy()]
    utc = early.to_numpy().copy()
    utc[second_pass] = late.to_numpy()[second_pass]
    return utc, twice
