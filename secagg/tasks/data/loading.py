"""The one way from a path to readings that can be trained on."""

import logging
from pathlib import Path

from secagg.errors import InputError
from secagg.tasks.data.columns import Columns
from secagg.tasks.data.findings import findings
from secagg.tasks.data.layouts import observe, select_rows
from secagg.tasks.data.regular import Grid, regularise
from secagg.tasks.data.settings import DAY, DataSettings, duration_text
from secagg.tasks.data.table import Table
from secagg.tasks.readings import Readings

_log = logging.getLogger(__name__)
_MOST_WARNINGS = 10


def read_grid(path: Path, settings: DataSettings) -> Grid:
    """Warns of whatever was left out, was assumed, or looks wrong."""
    table = Table.read(path, settings)
    select_rows(table)
    seen = observe(Columns(table))
    # The text is the bulk of the memory, and messages need only the rows' origins.
    table.cells = table.cells.clear()
    grid = regularise(table, seen)
    warnings = [*findings(grid), *table.notes]
    for warning in warnings[:_MOST_WARNINGS]:
        _log.warning("Warning: %s", warning)
    if warnings[_MOST_WARNINGS:]:
        _log.warning("`secagg data check` lists %d more.", len(warnings) - _MOST_WARNINGS)
    return grid


def read_meters(path: Path, settings: DataSettings) -> Readings:
    grid = read_grid(path, settings)
    if DAY % grid.step:
        raise InputError(
            f"{path.name} has a reading every {duration_text(grid.step)}, and forecasting needs a "
            "whole number of steps a day; see data.resample"
        )
    if settings.test_from is None:
        test_from = round(grid.values.shape[1] * (1 - settings.test_fraction))
    else:
        # An interval that the boundary falls in holds test readings, so it is not for training.
        boundary = grid.axis.seconds(settings.test_from, "data.test_from")
        test_from = max((boundary - grid.start) // grid.step, 0)
    unit = grid.unit or "data units"
    return Readings(grid.meters, grid.values, DAY // grid.step, test_from, unit, path.name)
