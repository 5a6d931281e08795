"""How a file is read, what looks wrong in it, and a data section that would fit it."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from secagg.errors import InputError
from secagg.tasks.data.columns import Columns
from secagg.tasks.data.findings import findings
from secagg.tasks.data.layouts import observe, select_rows
from secagg.tasks.data.regular import regularise
from secagg.tasks.data.settings import DataSettings, duration_text
from secagg.tasks.data.stamps import read_stamps
from secagg.tasks.data.suggest import suggest
from secagg.tasks.data.table import Table


@dataclass
class Check:
    rows: int
    columns: dict[str, str]
    sums: dict[str, float]
    format: dict[str, str]
    start: str | int | None = None
    end: str | int | None = None
    meters: int | None = None
    step: str | None = None
    readings: int | None = None
    # Errors would stop a run that used the suggested section. They are among the problems.
    errors: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    suggested: dict[str, Any] = field(default_factory=dict)


def check(path: Path, settings: DataSettings) -> Check:
    """Raises if the file's cells are ambiguous. Trouble past that point is reported."""
    table = Table.read(path, settings)
    columns = Columns(table)
    numbers = {name: columns.numbers_leniently(name)[0] for name in columns.of_kind("number")}
    sums = {name: float(values.sum()) for name, values in numbers.items()}
    result = Check(len(table.cells), dict(columns.kinds), sums, table.format)
    for name in numbers:
        try:
            columns.numbers(name)
        except InputError as error:
            result.problems.append(str(error))
    result.problems += [f"the column {name!r} is empty" for name in columns.of_kind("empty")]

    result.suggested = suggest(columns)
    if result.suggested:
        table.settings = DataSettings.model_validate(result.suggested)
        _check_series(columns, result)
    elif repeats := len(table.cells) - table.cells.n_unique():
        result.problems.append(f"{repeats:,} row(s) repeat an earlier one exactly")
    result.problems = list(dict.fromkeys([*result.errors, *result.problems, *table.notes]))
    return result


def _check_series(columns: Columns, result: Check) -> None:
    table = columns.table
    time = [table.column(name, "data.time") for name in table.settings.time]
    stamps = None
    if any(columns.kinds[name] == "time" for name in time):
        stamps = read_stamps(columns, time)
        result.start, result.end = map(
            stamps.axis.tell, (stamps.seconds.min(), stamps.seconds.max())
        )
        if stamps.hour_24 is not None:
            result.suggested.setdefault("stamps", "end")
    for name, kept in table.settings.where.items():
        cells = table.cells[table.column(name, "data.where")]
        if others := sorted(set(cells.drop_nulls().unique()) - set(kept)):
            result.problems.append(
                f"data.where leaves out the rows whose {name!r} is {others[:10]}"
            )
    try:
        if table.settings.where:
            table = replace(table)
            select_rows(table)
            columns, stamps = Columns(table), None
        seen = observe(columns, stamps)
        if not seen.axis.count and result.columns[time[0]] == "number" and len(time) < 3:
            result.columns[time[0]] = "time"
            del result.sums[time[0]]
        if result.start is None or table.settings.layout == "interval-columns":
            result.start, result.end = map(seen.axis.tell, (seen.times.min(), seen.times.max()))
        grid = regularise(table, seen)
    except InputError as error:
        result.errors.append(str(error))
        return
    result.meters, result.step = len(grid.meters), duration_text(grid.step)
    result.readings = int((grid.values == grid.values).sum())
    result.problems += findings(grid)
    if grid.unit:
        result.suggested.setdefault("unit", grid.unit)
