"""Recognising a day's or a week's intervals in a table's column names."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

from secagg.tasks.data import calendars
from secagg.tasks.data.settings import DAY, WEEK

_SPAN_OF_COUNT = dict.fromkeys((12, 24, 48, 96, 144, 288, 1440), DAY) | dict.fromkeys(
    (168, 336, 672), WEEK
)


def span_of(count: int) -> int | None:
    return _SPAN_OF_COUNT.get(count)


def interval_columns(columns: Sequence[str]) -> list[str]:
    """In time order, whatever the file's order; or none. Each is the next interval of its row."""
    clocks: dict[str, int] = {}
    numbered: dict[tuple[str, str], dict[str, int]] = defaultdict(dict)
    for name in columns:
        if label := re.fullmatch(
            r"\D*(\d{1,2}:\d\d(?::\d\d)?(?: ?[AaPp][Mm])?)([-\u2013~ ].*)?", name
        ):
            if clock := calendars.read_clock(label[1]):
                clocks[name] = clock.seconds
        elif label := re.fullmatch(r"(\D*)(\d{1,4})(\D*)", name):
            numbered[label[1].casefold(), label[3].casefold()][name] = int(label[2])
    _end_at_midnight(clocks)
    for positions in (clocks, *numbered.values()):
        ordered = sorted(positions, key=positions.__getitem__)
        gaps = {positions[b] - positions[a] for a, b in pairwise(ordered)}
        if span_of(len(ordered)) and len(gaps) == 1 and positions[ordered[0]] in (0, *gaps):
            return ordered
    return []


def _end_at_midnight(clocks: dict[str, int]) -> None:
    """In 0:30, 1:00, ..., 23:30, 0:00 each label ends its interval, and the last means 24:00."""
    labels = list(clocks)
    for edge, neighbour in (labels[:2], labels[:-3:-1]) if len(labels) > 2 else ():
        if clocks[edge] == 0 and clocks[neighbour] == max(clocks.values()):
            clocks[edge] = DAY
