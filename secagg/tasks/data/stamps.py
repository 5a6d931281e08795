"""Each row's time, in seconds, from one or more columns."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import date, datetime, timedelta
from typing import TypeVar

import numpy as np
import polars as pl
from numpy.typing import NDArray

from secagg.errors import InputError
from secagg.tasks.data import calendars, names
from secagg.tasks.data.calendars import NO_YEAR, Clock
from secagg.tasks.data.columns import Columns
from secagg.tasks.data.settings import DAY, HOUR, MINUTE, Moment, seconds_in
from secagg.tasks.data.table import Table

Seconds = NDArray[np.int64]
T = TypeVar("T")
EPOCH = datetime(1970, 1, 1)
# A spreadsheet's count of days on 1970-01-01, and the counts that are taken for dates.
_SERIAL_EPOCH, SERIALS = 25569, (20_000, 80_000)
_MOST_DATES = 100_000


@dataclass(frozen=True)
class Axis:
    """How seconds are told: as dates, or as the numbers of a column that only counts steps."""

    count: int | None = None

    def tell(self, seconds: int) -> str | int:
        if self.count:
            return int(seconds) // self.count
        return (EPOCH + timedelta(seconds=int(seconds))).isoformat()

    def seconds(self, moment: Moment, setting: str) -> int:
        if isinstance(moment, int) != bool(self.count):
            needed = "a whole number, as the time column counts steps" if self.count else "a date"
            raise InputError(f"{setting} is {moment}, but it must be {needed}")
        if isinstance(moment, int):
            return moment * (self.count or 0)
        if isinstance(moment, datetime) and moment.tzinfo:
            raise InputError(f"{setting} must be in the data's own time, with no offset")
        return round((datetime.fromisoformat(moment.isoformat()) - EPOCH).total_seconds())


@dataclass(frozen=True)
class Stamps:
    # As the clock on the wall showed them.
    seconds: Seconds
    axis: Axis = Axis()
    # East of UTC, where the stamps say. A zone's name gives only differences, and is not `exact`.
    offsets: Seconds | None = None
    exact: bool = False
    # The first row whose hour is 24, which suggests that stamps end their intervals.
    hour_24: int | None = None


def read_stamps(columns: Columns, time: list[str]) -> Stamps:
    """`time` is a stamp; a date and a time of day or period; or year, month, day and so on."""
    table = columns.table
    for name in time:
        if (cells := columns.present(name)).has_nulls():
            raise table.error(cells.is_null().arg_max() or 0, f"the time column {name!r} is empty")
    if len(time) >= 3:
        return _from_parts(columns, time)
    first = time[0]
    if columns.kinds[first] == "number":
        stamps = _from_numbers(columns, first)
    elif columns.kinds[first] == "text" and (count := _labelled_count(table, first)) is not None:
        stamps = _counted(table, first, count)
    else:
        stamps = _from_text(table, first, table.cells[first])
    return _add_time_of_day(columns, stamps, time[1]) if time[1:] else stamps


def _distinct(cells: pl.Series) -> tuple[list[str], NDArray[np.uint32]]:
    """The different texts, in order of appearance, and each row's index among them."""
    texts = cells.unique(maintain_order=True)
    return texts.to_list(), cells.cast(pl.Enum(texts)).to_physical().to_numpy()


def _read_each(
    table: Table,
    name: str,
    texts: list[str],
    index: NDArray[np.uint32],
    read: Callable[[str], T | None],
    what: str,
) -> list[T]:
    values = []
    for at, text in enumerate(texts):
        if (value := read(text)) is None:
            row = int(np.argmax(index == at))
            raise table.error(row, f"{table.cells[name][row]!r:.60} in {name!r} is not {what}")
        values.append(value)
    return values


def _from_text(table: Table, name: str, cells: pl.Series) -> Stamps:
    # Few dates and few times of day make up even millions of stamps, so each is read once.
    days = cells.str.replace(calendars.CLOCK_PART, "")
    clocks = cells.str.slice(days.str.len_chars())
    return _with_clocks(table, name, _dates(table, name, days), clocks)


def _dates(table: Table, name: str, cells: pl.Series) -> Seconds:
    texts, index = _distinct(cells)
    if len(texts) > _MOST_DATES:
        raise InputError(f"{table.path.name}: the column {name!r} does not hold dates")
    order = table.settings.date_order or _date_order(table, name, texts, index)
    what = f"a date (read in the order {order}; see data.date_order)"
    dates = _read_each(table, name, texts, index, lambda t: calendars.read_date(t, order), what)
    if any(day.year == NO_YEAR for day in dates):
        dates = _with_years(table, name, dates, index)
    days = np.array(dates, "datetime64[D]").astype(np.int64)
    return days[index] * DAY


def _date_order(table: Table, name: str, texts: list[str], index: NDArray[np.uint32]) -> str:
    readings = {o: [calendars.read_date(t, o) for t in texts] for o in calendars.ORDERS}
    if table.settings.step and len(set(map(tuple, readings.values()))) > 1:
        raise table.error(0, "with data.step, these dates need data.date_order too")
    fewest = min(dates.count(None) for dates in readings.values())
    fitting = {o: dates for o, dates in readings.items() if dates.count(None) == fewest}
    if fewest:
        return next(iter(fitting))
    # With the year in two digits, taking the day for it scatters the dates over many years.
    spans = {
        order: np.ptp([day.toordinal() for day in dates if day]) for order, dates in fitting.items()
    }
    year_last = min((span for order, span in spans.items() if order != "ymd"), default=math.inf)
    year_first = spans.get("ymd", math.inf)
    orders = [
        order
        for order in fitting
        if (year_first if order == "ymd" else year_last)
        <= max(20 * min(year_first, year_last), 360)
    ]
    for other in orders[1:]:
        for at, (one, two) in enumerate(zip(fitting[orders[0]], fitting[other], strict=True)):
            if one != two:
                raise table.error(
                    int(np.argmax(index == at)),
                    f"{texts[at]!r} in {name!r} could be {one} or {two}, and no date in the file "
                    f"settles it. Set data.date_order to {' or '.join(map(repr, orders))}",
                )
    if len(orders) < len(calendars.ORDERS):
        table.format["dates"] = orders[-1]
    return orders[-1]


def _with_years(
    table: Table, name: str, dates: list[date], index: NDArray[np.uint32]
) -> list[date]:
    if (
        dated := next((at for at, day in enumerate(dates) if day.year != NO_YEAR), None)
    ) is not None:
        raise table.error(
            int(np.argmax(index == dated)), f"only some dates in {name!r} have a year"
        )
    # A file that runs in order from July to June passes into a second year.
    days = np.array([day.toordinal() for day in dates])
    earlier = days < days[0]
    steps_back = [np.count_nonzero(np.diff(d[index]) < 0) for d in (days, days + 366 * earlier)]
    if table.settings.step or not (
        steps_back[1] < steps_back[0] and steps_back[1] * 20 < len(index)
    ):
        earlier[:] = False
    leap_days = [at for at, day in enumerate(dates) if (day.month, day.day) == (2, 29)]
    year = table.settings.year
    if year is None and table.settings.step:
        raise table.error(0, "the dates have no year; with data.step, set data.year too")
    if year is None:
        year = 2000 - int(earlier[leap_days[0]]) if leap_days else 2001
        table.note(0, f"the dates have no year, so they start in {year} (data.year)")
    try:
        return [day.replace(year=year + int(on)) for day, on in zip(dates, earlier, strict=True)]
    except ValueError:
        row = int(np.argmax(index == leap_days[0]))
        raise table.error(row, f"29 February does not fit data.year = {year}") from None


def _with_clocks(table: Table, name: str, days: Seconds, cells: pl.Series) -> Stamps:
    def read(text: str) -> Clock | None:
        return calendars.read_clock(text) if text else Clock(0)

    texts, index = _distinct(cells.fill_null(""))
    clocks = _read_each(table, name, texts, index, read, "a time of day")
    seconds = np.array([clock.seconds for clock in clocks])[index]
    stamps = Stamps(days + seconds, hour_24=_first(seconds == DAY))
    zoned = np.array([clock.offset is not None for clock in clocks])
    if not zoned.any():
        return stamps
    if (row := _first(~zoned[index])) is not None:
        raise table.error(row, f"this stamp in {name!r} has no time zone, though others have")
    offsets = np.array([clock.offset for clock in clocks])[index]
    return replace(stamps, offsets=offsets, exact=all(clock.exact for clock in clocks))


def _first(rows: NDArray[np.bool_]) -> int | None:
    return int(rows.argmax()) if rows.any() else None


def _from_numbers(columns: Columns, name: str) -> Stamps:
    table, values = columns.table, columns.numbers(name).to_numpy()
    low, high, cells = values.min(), values.max(), table.cells[name]
    whole = bool((values == np.floor(values)).all())
    is_date = names.says(name, {"date", "datum"}) or table.settings.layout == "interval-columns"
    is_count = table.settings.step and names.says(name, set(names.STEP_OF_WORD))
    if not (table.settings.time_step or is_count):
        compact = r"^((?:19|20)\d\d(?:0[1-9]|1[0-2])[0-3]\d)(?:([012]\d)([0-5]\d)?([0-5]\d)?)?$"
        if cells.str.contains(compact).all():
            clocks = cells.str.slice(8).str.pad_end(6, "0").str.replace(r"(..)(..)", "$1:$2:")
            return _with_clocks(table, name, _dates(table, name, cells.str.slice(0, 8)), clocks)
        for per_second in (1, 1e3, 1e6, 1e9):
            if 3e8 * per_second < low <= high < 5e9 * per_second:
                table.format["times"] = "since 1970, in UTC"
                seconds = np.rint(values / per_second).astype(np.int64)
                return Stamps(seconds, offsets=np.zeros_like(seconds), exact=True)
        if SERIALS[0] < low <= high < SERIALS[1] and (not whole or is_date):
            table.format["times"] = "spreadsheet serial numbers"
            # A spreadsheet shows too few digits for seconds.
            minutes = np.rint((values - _SERIAL_EPOCH) * (DAY / MINUTE)).astype(np.int64)
            return Stamps(minutes * MINUTE)
    return _counted(table, name, _whole(columns, name, -(10**9), 10**10))


def _labelled_count(table: Table, name: str) -> Seconds | None:
    """The numbers in labels such as w44 or "day 3"."""
    numbers = table.cells[name].str.extract(r"^[^\d\W]+[ _-]?(\d{1,9})$")
    return None if numbers.has_nulls() else numbers.cast(pl.Int64).to_numpy()


def _counted(table: Table, name: str, counts: Seconds) -> Stamps:
    named = [
        step for word, step in names.STEP_OF_WORD.items() if names.says(name, {word, word + "s"})
    ]
    if table.settings.time_step:
        step = seconds_in(table.settings.time_step)
    elif len(named) == 1 and not names.says(name, {"half", "quarter"}):
        step = named[0]
    else:
        raise table.error(
            0,
            f"the time column {name!r} holds numbers such as {counts[0]}, not dates. Set "
            'data.time_step to the time from one number to the next, such as "1h"',
        )
    if int(np.abs(counts).max()) * step > 10**12:
        raise table.error(int(np.abs(counts).argmax()), f"{name!r} is too large to count steps")
    return Stamps(counts * step, Axis(step))


def _whole(columns: Columns, name: str, least: int, most: int) -> Seconds:
    values = columns.numbers(name).to_numpy()
    if (
        row := _first(~((values == np.floor(values)) & (values >= least) & (values <= most)))
    ) is not None:
        cause = f"{values[row]:g} in {name!r} is not a whole number from {least} to {most}"
        raise columns.table.error(row, cause)
    return values.astype(np.int64)


def _add_time_of_day(columns: Columns, stamps: Stamps, name: str) -> Stamps:
    table = columns.table
    if (row := _first(stamps.seconds % DAY != 0)) is not None:
        raise table.error(
            row, f"the date has a time of day already; take {name!r} out of data.time"
        )
    axis = Axis(MINUTE) if stamps.axis.count else stamps.axis
    if columns.kinds[name] != "number":
        # Here 00:00-00:30 is an interval, not an offset.
        cells = table.cells[name].str.replace(r"\s*[-\u2013~]\s*\d{1,2}:\d\d(:\d\d)?$", "")
        return replace(_with_clocks(table, name, stamps.seconds, cells), axis=axis)
    # The day's periods, numbered from 0 or from 1. A day on which clocks go back has an hour more.
    periods = _whole(columns, name, 0, 1500)
    given, step = table.settings.first_period, table.settings.step
    if step:
        if given is None:
            raise table.error(0, f"with data.step, {name!r} needs data.first_period: 0 or 1")
        return Stamps(stamps.seconds + (periods - given) * seconds_in(step), axis)
    first = int(periods.min() > 0) if given is None else given
    count = int(periods.max()) + 1 - first
    fitting = [DAY // n for n in (24, 48, 96, 144, 288, 1440) if n <= count <= n + n // 24]
    if names.says(name, {"hour"}) and count < 24:
        fitting, first = [HOUR], given or 0
    if not fitting:
        raise table.error(0, f"{name!r} runs to {periods.max()}, which is not a day's periods")
    return Stamps(stamps.seconds + (periods - first) * fitting[0], axis)


def _from_parts(columns: Columns, time: list[str]) -> Stamps:
    bounds = [(1900, 2200), (1, 12), (1, 31), (0, 24), (0, 59)]
    year, month, day, *clock = (_whole(columns, n, *b) for n, b in zip(time, bounds, strict=False))
    months = ((year - 1970) * 12 + month - 1).astype("datetime64[M]")
    days = months.astype("datetime64[D]") + (day - 1)
    if (row := _first(days.astype("datetime64[M]") != months)) is not None:
        raise columns.table.error(row, f"month {month[row]} has no day {day[row]}")
    seconds = days.astype(np.int64) * DAY
    for part, size in zip(clock, (HOUR, MINUTE), strict=False):
        seconds += part * size
    return Stamps(seconds, hour_24=_first(clock[0] == 24) if clock else None)
