"""Finding the header and the data among a file's titles, unit rows, totals and footnotes."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Literal

from secagg.tasks.data import calendars, names, numbers

Row = Sequence[str | None]
Kind = Literal["number", "time", "clock", "text", "empty"]
_COLUMNS_LOOKED_AT = 64
_UNIT = re.compile(r"[\[(].*[\])]|[kmg]?(wh?|vah?|varh?)|°[cf]|%|m/s|m3|m³|[dmyhs./: -]{8,}", re.I)


def kind_of(cell: str | None, missing: frozenset[str]) -> Kind:
    if cell is None or cell.lower() in missing:
        return "empty"
    if numbers.looks_like_number(cell):
        return "number"
    if calendars.looks_like_clock(cell):
        return "clock"
    return "time" if calendars.looks_like_date(cell) else "text"


def common_kind(cells: Sequence[str | None], missing: frozenset[str]) -> Kind:
    kinds = Counter(kind_of(cell, missing) for cell in cells)
    del kinds["empty"]
    return max(kinds, key=lambda kind: (kinds[kind], kind != "text"), default="empty")


class Shape:
    """What a data row looks like, learned from the later of a file's first rows.

    The anchor is the column that every data row fills: the dates, or else the first numbers.
    """

    def __init__(self, head: Sequence[Row], missing: frozenset[str]) -> None:
        self._missing = missing
        fullest = max(map(_filled, head), default=0)
        rows = [row for row in head if _filled(row) >= min(fullest, 2)]
        body = rows[len(rows) // 2 :][-20:]
        self._width = sorted(map(_filled, body))[len(body) // 2]
        columns = list(zip(*body, strict=True))
        self._used = [at for at, column in enumerate(columns) if any(column)]
        looked_at = {*range(len(columns))[:_COLUMNS_LOOKED_AT], *range(len(columns))[-8:]}
        kinds = {at: common_kind(columns[at], missing) for at in sorted(looked_at)}
        self._values = {at: kind for at, kind in kinds.items() if kind not in ("text", "empty")}
        self._anchor = min(
            self._values,
            key=lambda at: (self._values[at] != "time", columns[at].count(None) > 1, at),
            default=None,
        )

    def find_header(self, head: Sequence[Row]) -> tuple[int | None, int]:
        """The header's index, if there is one, and that of the first data row."""
        if self._anchor is None:
            header = next(at for at, row in enumerate(head) if self._is_full(row))
            return header, header + 1
        # Export details above the table can pass for a data row, but not for three running.
        runs = (at for at in range(len(head)) if all(map(self._is_anchored, head[at : at + 3])))
        start = next(runs, None)
        if start is None or start > len(head) - 3:
            start = max(at for at, row in enumerate(head) if self._is_anchored(row))
        while start and (self._is_anchored(head[start - 1]) or self._is_damaged(head, start - 1)):
            start -= 1
        above = [at for at in range(max(start - 2, 0), start) if self._is_label(head[at])]
        if len(above) == 2 and _is_under_header(
            *([head[start - up][at] for at in self._used] for up in (1, 2))
        ):
            above.pop()
        return (above[-1] if above else None), start

    def is_footer(self, row: Row, earlier: Row) -> bool:
        """`earlier` is a data row, which shows whether a word such as "Total" is usual here."""
        if self._is_anchored(row) and self._values[self._anchor or 0] == "time":
            return False
        if any(names.is_total(cell) for cell in row if cell and cell not in earlier):
            return True
        if self._anchor is None or self._is_anchored(row):
            return False
        # A full row with an unreadable date is damaged data, and must be reported as such.
        return row[self._anchor] is None or _filled(row) < self._width

    def _is_anchored(self, row: Row) -> bool:
        return self._anchor is not None and self._fits(row, self._anchor)

    def _fits(self, row: Row, at: int) -> bool:
        return kind_of(row[at], self._missing) == self._values[at]

    def _is_full(self, row: Row) -> bool:
        return _filled(row) * 2 >= self._width and _filled(row) >= min(self._width, 2)

    def _is_label(self, row: Row) -> bool:
        """A header may leave its first cell empty, and a row of units nearly all of them."""
        over_values = any(row[at] for at in self._values if at != 0)
        return self._is_full(row) or (over_values and _filled(row) >= 1 and row[0] is None)

    def _is_damaged(self, head: Sequence[Row], at: int) -> bool:
        """A data row whose anchor is unreadable. Only the row above tells it from a header."""
        fitting = sum(self._fits(head[at], column) for column in self._values)
        if not fitting or fitting < len(self._values) - 1 or at == 0:
            return False
        is_named = any(cell and names.says(cell, names.TIME_WORDS) for cell in head[at])
        return not is_named and _filled(head[at - 1]) >= self._width


def _filled(row: Row) -> int:
    return len(row) - row.count(None)


def _is_under_header(row: Row, above: Row) -> bool:
    """Whether `row` is a row of units or notes, and `above` the header."""

    def score(cells: Row) -> tuple[int, int, int]:
        texts = {cell for cell in cells if cell}
        roles = sum(names.says(text, names.TIME_WORDS | names.METER_WORDS) for text in texts)
        return len(texts), roles, -sum(bool(_UNIT.fullmatch(text)) for text in texts)

    return score(above) > score(row)
