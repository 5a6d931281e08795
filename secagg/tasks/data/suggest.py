"""Proposing a data section for a table. The user confirms it by putting it in a config."""

import re
from collections import defaultdict
from typing import Any

import polars as pl

from secagg.tasks.data import calendars, intervals, names
from secagg.tasks.data.columns import Columns
from secagg.tasks.data.stamps import SERIALS

_PERIOD_WORDS = {"hour", "period", "interval", "slot", "hh", "he", "stunde", "hora"}


def suggest(columns: Columns) -> dict[str, Any]:
    """Empty for a table with no time or no numbers. What the user has set is kept."""
    settings = columns.table.settings
    given = settings.model_dump(exclude_unset=True)
    time = settings.time or _time(columns)
    numbers = [name for name in columns.of_kind("number") if name not in time]
    if not time or not numbers or given.keys() & {"layout", "value"}:
        return given if time and numbers else {}
    time = [columns.table.column(name, "data.time") for name in time]

    section: dict[str, Any] = {"layout": "long", "time": time}
    others = [name for name in columns.kinds if name not in time]
    if (
        len(time) == 1
        and _is_daily(columns, time[0])
        and (day := intervals.interval_columns(others))
    ):
        section["layout"] = "interval-columns"
        others = [name for name in others if name not in day]
        if ":" not in day[0]:
            columns.table.note(
                0,
                f"took the columns {day[0]!r} to {day[-1]!r} for each row's intervals. If they "
                'are meters, use layout = "meter-columns"',
            )
    section |= _meter_and_filter(columns, time, others)
    if section["layout"] == "long":
        numbers = [name for name in numbers if name != section.get("meter")] or numbers
        alike = [] if "meter" in section else _alike(numbers)
        if len(alike) > 1:
            section["layout"] = "meter-columns"
            if len(alike) < len(numbers):
                section["value"] = alike
        else:
            section["value"] = [_best_value(columns, numbers)]
    return section | given


def _named(columns: Columns, vocabulary: set[str] | frozenset[str], *kinds: Any) -> list[str]:
    return [name for name in columns.of_kind(*kinds) if names.says(name, vocabulary)]


def _time(columns: Columns) -> list[str]:
    parts = []
    for word in ("year", "month", "day", "hour", "minute"):
        if not (found := [n for n in columns.of_kind("number") if names.words(n) == [word]]):
            break
        parts += found[:1]
    # Of several, prefer the one that varies most, and then a start to an end.
    stamps = sorted(
        columns.of_kind("time"),
        key=lambda name: (-columns.table.cells[name].n_unique(), names.says(name, {"end", "to"})),
    )
    if not stamps and len(parts) >= 3:
        return parts
    stamps = stamps or _named(columns, names.TIME_WORDS - _PERIOD_WORDS, "number")[:1]
    if not stamps:
        labelled = _named(columns, {"week", "day"}, "text")
        return (labelled or _named(columns, names.TIME_WORDS, "number") or _serials(columns))[:1]
    if not _is_daily(columns, stamps[0]):
        return stamps[:1]
    clocks = sorted(columns.of_kind("clock"), key=lambda name: names.says(name, {"end", "to"}))
    periods = [
        name
        for name in _named(columns, _PERIOD_WORDS, "number")
        if not re.search(r"\d", name) and not names.unit_in(name)
    ]
    return stamps[:1] + (clocks + periods)[:1]


def _serials(columns: Columns) -> list[str]:
    """In a table with a row a day, the columns that could be a spreadsheet's dates."""
    day = intervals.interval_columns(list(columns.kinds))
    return [
        name
        for name in (columns.of_kind("number") if day else [])
        if name not in day and columns.numbers_leniently(name)[0].is_between(*SERIALS).all()
    ]


def _is_daily(columns: Columns, name: str) -> bool:
    cells = columns.table.cells[name].drop_nulls().head(5000)
    if columns.kinds[name] != "time":
        return not cells.str.contains(r"[.,]\d*[1-9]|^\d{9}").any() and not names.says(
            name, {"hour"}
        )
    clocks = cells.str.extract(calendars.CLOCK_PART, 0).drop_nulls().unique()
    return all(getattr(calendars.read_clock(text), "seconds", 1) == 0 for text in clocks)


def _meter_and_filter(columns: Columns, time: list[str], others: list[str]) -> dict[str, Any]:
    """The column that tells rows of one time apart; and, if it is not enough, a second one."""
    table = columns.table
    labels = [n for n in others if columns.kinds[n] == "text" or names.is_identifier(n)]
    labels = [n for n in labels if not table.cells[n].has_nulls() and not names.unit_in(n)]
    if table.format.get("header") == "none":
        labels += [n for n in others[:-1][:2] if n not in labels and _is_whole(table.cells[n])]
    if not labels:
        return {}
    rows = table.cells.with_columns(table.origins["file"].alias("\0"))

    def distinct(*keys: str) -> int:
        return rows.select(*time, *keys).hash_rows().n_unique()

    # A column with a new value in every row numbers the rows, not the meters.
    labels = [name for name in labels[:20] if rows[name].n_unique() < len(rows) or len(rows) < 3]
    alone = distinct("\0")
    useful = [name for name in labels if distinct("\0", name) > alone or _is_id(rows, name)]
    if not useful:
        return {}
    meter = max(useful, key=lambda name: (names.is_identifier(name), distinct(name)))
    section: dict[str, Any] = {"meter": meter}
    if (with_meter := distinct(meter)) < 0.9 * len(rows):
        kinds = [name for name in labels if name != meter and distinct(meter, name) > with_meter]
        if kind := max(kinds, key=lambda name: distinct(meter, name), default=None):
            counts = rows[kind].value_counts(name="\0").sort("\0", kind, descending=[True, False])
            section["where"] = {kind: [counts[kind][0]]}
    return section


def _is_whole(cells: pl.Series) -> bool:
    return bool(cells.head(1000).str.contains(r"^[^.,]+$").all())


def _is_id(rows: pl.DataFrame, name: str) -> bool:
    """Named as a meter, and the same throughout each file."""
    one_a_file = rows.select("\0", name).hash_rows().n_unique() == rows["\0"].n_unique()
    return one_a_file and names.is_identifier(name)


def _alike(numbers: list[str]) -> list[str]:
    """The largest set of columns whose names differ only in their digits."""
    families = defaultdict(list)
    for name in numbers:
        families[tuple(word for word in names.words(name) if not word.isdigit())].append(name)
    family = max(families.values(), key=len)
    valued = {n for n in numbers if any(names.says(n, words) for words in names.VALUE_WORDS)}
    if valued:
        return family if valued & set(family) or len(family) > 2 * len(valued) else []
    # Many columns with unlike names, none of which names a quantity, are named after meters.
    return numbers if len(numbers) > 3 * len(family) else family


def _best_value(columns: Columns, numbers: list[str]) -> str:
    def score(name: str) -> tuple[Any, ...]:
        says = [names.says(name, words) for words in names.VALUE_WORDS]
        filled = -columns.table.cells[name].null_count()
        return any(says[1:]), says[0], says[1], filled, not names.says(name, {"gas", "forecast"})

    return max(numbers, key=score)
