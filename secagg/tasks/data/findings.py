"""What looks wrong in readings that could be read."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from secagg.tasks.data.regular import Grid
from secagg.tasks.data.settings import DAY

# A unit's prefix is a factor of 1000. A real household's level can move by a factor of ten.
_DECADES_OF_A_UNIT_CHANGE = 2.5
_DAYS_EACH_SIDE = 7


def findings(grid: Grid) -> list[str]:
    return [*_unit_changes(grid), *_odd_meters(grid)]


def _some(meters: list[str]) -> str:
    more = f" and {len(meters) - 3:,} more" if len(meters) > 3 else ""
    return ", ".join(map(repr, meters[:3])) + more


def _unit_changes(grid: Grid) -> Iterator[str]:
    per_day = max(DAY // grid.step, 1)
    lead = grid.start % DAY // grid.step
    edges = np.maximum(np.arange(-lead, grid.values.shape[1], per_day), 0)
    peaks = np.fmax.reduceat(np.abs(grid.values), edges, axis=1)
    changes = defaultdict(list)
    for meter, row in zip(grid.meters, peaks, strict=True):
        if change := _level_change(row):
            changes[change].append(meter)
    for (day, decades), meters in sorted(changes.items(), key=lambda item: -len(item[1]))[:5]:
        moment, factor = grid.tell(int(edges[day])), 10.0**decades
        which = "" if len(meters) == len(grid.meters) else ", meters = [...]"
        yield (
            f"the readings of {_some(meters)} {'rise' if decades > 0 else 'fall'} about "
            f"{10 ** abs(decades):,}-fold from {moment}. If the unit changes there, set "
            f"data.rescale = [{{ before = {moment}, factor = {factor:g}{which} }}]"
        )


def _level_change(peaks: NDArray[np.float64]) -> tuple[int, int] | None:
    """The day on which daily peaks move by a power of 1000 for good, and that power of ten."""
    days = np.flatnonzero(peaks > 0)
    side = min(_DAYS_EACH_SIDE, len(days) // 4)
    levels = np.log10(peaks[days])
    if side < 2 or np.ptp(levels) < _DECADES_OF_A_UNIT_CHANGE:
        return None
    windows = sliding_window_view(levels, side)
    means = windows.mean(axis=1)
    at = int(np.abs(means[side:] - means[:-side]).argmax())
    shift = np.median(windows[at + side]) - np.median(windows[at])
    if abs(shift) < _DECADES_OF_A_UNIT_CHANGE:
        return None
    return int(days[at + side]), 3 * round(shift / 3)


def _odd_meters(grid: Grid) -> Iterator[str]:
    values, present = grid.values, ~np.isnan(grid.values)
    counts = present.sum(axis=1)
    spans = present.shape[1] - present[:, ::-1].argmax(axis=1) - present.argmax(axis=1)
    gaps, negative = np.where(counts > 0, spans - counts, 0), (values < 0).sum(axis=1)
    changes = np.diff(values, axis=1)
    rising = ~(changes < 0).any(axis=1) & ((changes > 0).sum(axis=1) > np.maximum(counts / 2, 48))
    for chosen, text in [
        (counts == 0, "no reading at all"),
        ((counts > 0) & ((values == 0).sum(axis=1) == counts), "only zeros"),
        (rising, "readings that never fall, like a register's running total and not a load"),
        (negative > 0, f"{negative.sum():,} negative reading(s) in all"),
        (gaps > 0, f"gaps, of {gaps.sum():,} step(s) in all"),
    ]:
        if chosen.any():
            meters = [grid.meters[at] for at in np.flatnonzero(chosen)]
            yield f"{_some(meters)} {'has' if len(meters) == 1 else 'have'} {text}"
