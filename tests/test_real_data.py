"""Published files, against values worked out with the standard library alone."""

import csv
import gzip
import json
import lzma
import math
from datetime import date

import numpy as np
import pytest
from support import secagg

from secagg.tasks.data.check import check
from secagg.tasks.data.loading import read_grid
from secagg.tasks.data.settings import DataSettings


def plain_rows(path):
    opener = {".gz": gzip.open, ".xz": lzma.open}.get(path.suffix, open)
    with opener(path, "rt", encoding="cp949" if "korea" in str(path) else "utf-8") as file:
        return list(csv.reader(file))


def as_suggested(path, **settings):
    return read_grid(path, DataSettings(**check(path, DataSettings()).suggested | settings))


def number(cell):
    return float(cell) if cell.strip() not in ("", "Null") else math.nan


def test_every_file_has_the_right_rows_and_sums(real_data):
    paths = sorted(p for p in real_data.rglob("*") if p.is_file() and p.suffix != ".md")
    assert len(paths) > 50
    for path in paths:
        rows, result = plain_rows(path), check(path, DataSettings())
        rows = rows if "kdd" in path.parent.name else rows[1:]
        assert (result.rows, result.errors) == (len(rows), []), path
        expected = {}
        for at, name in enumerate(result.columns):
            try:
                values = np.array([number(row[at]) for row in rows if at < len(row)])
            except ValueError:
                continue
            if not np.isnan(values).all():
                expected[name] = np.nansum(values)
        assert result.sums == pytest.approx(expected, rel=1e-9), path
        assert bool(result.suggested) != ("kdd" in path.parent.name), path


def test_both_tetouan_headers_give_the_same_hourly_power(real_data):
    zones = [f"Zone {zone} Power Consumption" for zone in (1, 2, 3)]
    settings = DataSettings(
        layout="meter-columns", time="DateTime", value=zones, resample="1h", quantity="power"
    )
    for path in (real_data / "tetouan").iterdir():
        expected = np.array([row[6:] for row in plain_rows(path)[1:]], float).T
        grid = read_grid(path, settings)
        assert (grid.tell(0), grid.tell(8735)) == ("2017-01-01T00:00:00", "2017-12-30T23:00:00")
        np.testing.assert_allclose(grid.values, expected.reshape(3, -1, 6).mean(axis=2))
        assert np.array_equal(as_suggested(path).values, expected)


def test_swiss_weeks_add_up_to_the_hourly_file(real_data):
    folder = real_data / "swiss-households"
    weekly = as_suggested(folder / "elcons_15min.csv.xz", resample="1h", quantity="energy")
    hourly, expected = as_suggested(folder / "hourly.csv.gz"), np.empty((430, 1176))
    rank = {name: at for at, name in enumerate(hourly.meters)}
    for meter, hour, kwh in plain_rows(folder / "hourly.csv.gz")[1:]:
        expected[rank[meter], int(hour)] = float(kwh)
    assert np.array_equal(hourly.values, expected) and weekly.meters == hourly.meters
    np.testing.assert_allclose(weekly.values, expected, atol=1e-3)


def test_the_korean_files_unit_change_is_found_and_can_be_undone(real_data):
    path = real_data / "korea-pv" / "KWP.csv"
    result = json.loads(secagg("data", "check", path, "--json").stdout)
    assert (result["start"], result["end"]) == ("2017-01-01T00:00:00", "2022-07-31T23:00:00")
    assert "fall about 1,000-fold from 2021-09-01" in result["problems"][0]

    grid = as_suggested(path, rescale=[{"before": date(2021, 9, 1), "factor": 0.001}])
    expected = np.full((3, 2038, 24), np.nan)
    for plant, day, _, *hours in plain_rows(path)[1:]:
        at = grid.meters.index(plant), (date.fromisoformat(day) - date(2017, 1, 1)).days
        expected[at] = np.array(list(map(number, hours))) / (1000 if day < "2021-09" else 1)
    np.testing.assert_allclose(grid.values, expected.reshape(3, -1))


def test_the_buildings_cover_one_year_each(real_data):
    folder = real_data / "oedi-buildings"
    grid = as_suggested(folder, year=2017)
    assert grid.values.shape == (14, 8760) and grid.tell(0) == "2017-01-01T00:00:00"
    for name, values in zip(grid.meters, grid.values, strict=True):
        assert values.tolist() == [
            float(row[1]) for row in plain_rows(folder / f"{name}.csv.gz")[1:]
        ]


def test_london_has_a_file_a_meter(real_data):
    folder = real_data / "london-households" / "halfhourly-2013"
    grid, expected = as_suggested(folder), np.full((22, 17520), np.nan)
    for at, name in enumerate(grid.meters):
        for _, stamp, kwh in plain_rows(folder / f"{name}.csv.gz")[1:]:
            since = np.datetime64(stamp[:19]) - np.datetime64("2013-01-01")
            expected[at, since // np.timedelta64(30, "m")] = number(kwh)
    np.testing.assert_array_equal(grid.values, expected)
    assert as_suggested(folder.parent / "daily_block_1.csv.gz").values.shape[0] == 50


def test_ausgrid_copies(real_data):
    wide = as_suggested(real_data / "ausgrid" / "36_customers_2012-2013_on_the_hour.csv.gz")
    gaps = dict(zip(wide.meters, np.isnan(wide.values).sum(axis=1), strict=True))
    assert wide.values.shape == (36, 8760) and (gaps["User2"], gaps["User36"]) == (1944, 5976)
    one = as_suggested(real_data / "ausgrid" / "customer12_2011-2012.csv")
    assert (one.values.shape, one.step, one.values[0, 1]) == ((1, 17568), 1800, 0.578)
