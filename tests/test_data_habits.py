"""One small table, saved in every way. Each gives the clean result, or a message that helps."""

import bz2
import gzip
import lzma
import unicodedata
import zipfile
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl
import pytest
import xlsxwriter
from hypothesis import given
from hypothesis import strategies as st

from secagg.errors import InputError
from secagg.tasks.data import files
from secagg.tasks.data.check import check
from secagg.tasks.data.loading import read_grid, read_meters
from secagg.tasks.data.settings import DataSettings

METERS, START, HOURS = ["007", "Müller"], datetime(2023, 3, 12), 48
TIMES = [START + timedelta(hours=hour) for hour in range(HOURS)]
VALUES = np.random.default_rng(0).uniform(0, 2500, (2, HOURS)).round(2)
LONG = {"meter": "meter", "time": "time", "value": "kwh"}


def rows(stamp=str, number=str, times=TIMES):
    return [["meter", "time", "kwh"]] + [
        [meter, stamp(time), number(float(value))]
        for meter, values in zip(METERS, VALUES, strict=True)
        for time, value in zip(times, values, strict=False)
    ]


def text(table=None, separator=","):
    def quoted(cell):
        return f'"{cell}"' if separator in cell or "\n" in cell else cell

    return "".join(separator.join(map(quoted, row)) + "\n" for row in table or rows())


def changed(row, column, cell):
    table = rows()
    table[row][column] = cell
    return text(table)


def dated(pattern):
    return text(rows(lambda time: time.strftime(pattern)))


def european(value, thousands):
    return f"{value:,}".translate({ord(","): thousands, ord("."): ","})


@pytest.fixture
def save(tmp_path):
    def save(content, name="meters.csv"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


def read(path, **settings):
    return read_grid(path, DataSettings(**LONG | settings))


def assert_clean(grid, values=VALUES, meters=METERS):
    assert (grid.meters, grid.tell(0), grid.step) == (meters, START.isoformat(), 3600)
    np.testing.assert_allclose(grid.values, values, rtol=1e-12)


def as_suggested(path):
    result = check(path, DataSettings())
    assert result.errors == []
    return read_grid(path, DataSettings(**result.suggested))


HEAD, *BODY = rows()
SAME = {
    "clean": text(),
    "semicolons": text(separator=";"),
    "tabs": text(separator="\t"),
    "bars": text(separator="|"),
    "decimal commas": text(rows(number=lambda v: european(v, "")), ";"),
    "quoted decimal commas": text(rows(number=lambda v: european(v, ""))),
    "thousands points": text(rows(number=lambda v: european(v, ".")), ";"),
    "thousands spaces": text(rows(number=lambda v: european(v, "\u202f")), ";"),
    "thousands commas": text(rows(number="{:,}".format)),
    "swiss thousands": text(rows(number=lambda v: f"{v:,}".replace(",", "'")), ";"),
    "exponents": text(rows(number="{:.8E}".format)),
    "byte-order mark": text().encode("utf-8-sig"),
    "utf-16": text(separator="\t").encode("utf-16"),
    "windows-1252": text().encode("cp1252"),
    "decomposed accents": unicodedata.normalize("NFD", text()),
    "windows lines": text().replace("\n", "\r\n"),
    "mac lines": text().replace("\n", "\r"),
    "title": "Meter export, March\n\n" + text(),
    "export details": "Exported,2024-01-05\nRows,96\nFrom,2023-03-12,00:00\n" + text(),
    "wider export details": "Id,Kind,From,To,Unit\n77,Load,12/03/2023,13/03/2023,kWh\n" + text(),
    "a usual total": text([[*HEAD, "kind"], *([*row, "Total"] for row in BODY)]),
    "separator line": "sep=;\n" + text(separator=";"),
    "group names": text([["", "Reading", "Reading"], HEAD, *BODY]),
    "units": text([HEAD, ["", "", "kWh"], *BODY]),
    "full units": text([HEAD, ["-", "YYYY-MM-DD hh:mm", "[kWh]"], *BODY]),
    "total": text([HEAD, *BODY, ["Total", "", "99999"]]),
    "footnote": text() + "\nEnd of report\n",
    "empty rows": text().replace("\n", "\n\n,,\n  \n"),
    "padding": text().replace(",", " , "),
    "quotes after spaces": text([[f' "{cell}"' for cell in row] for row in rows()]),
    "trailing separator": text().replace("\n", ",\n"),
    "header spelling": text([[" METER", "Time ", "k_Wh"], *BODY]),
    "column order": text([row[::-1] for row in rows()]),
    "note with line breaks": text([[*HEAD, "note"], *([*row, "a\nb"] for row in BODY)]),
    "joined exports": text([HEAD, *BODY[:30], HEAD, *BODY[30:]]),
    "shuffled": text([HEAD, *np.random.default_rng(0).permutation(BODY).tolist()]),
    "repeated rows": text([HEAD, *BODY, *BODY[10:40]]),
    "day first": dated("%d/%m/%Y %H:%M"),
    "month first": dated("%-m/%-d/%Y %-I:%M %p"),
    "dots": dated("%d.%m.%Y %H:%M:%S"),
    "short year": dated("%d.%m.%y %H:%M"),
    "month names": dated("%d-%b-%y %H:%M"),
    "long dates": dated("%A, %B %d, %Y %I %p"),
    "sas": dated("%d%b%Y:%H:%M:%S"),
    "japanese": dated("%Y年%m月%d日 %H:%M"),
    "iso with zone": dated("%Y-%m-%dT%H:%M:%S.000+01:00"),
    "digits": dated("%Y%m%d%H%M"),
    "bare midnight": text().replace(" 00:00:00", ""),
    "hour 24": text().replace("2023-03-13 00:00", "2023-03-12 24:00"),
    "unix seconds": text(rows(lambda t: f"{t.replace(tzinfo=UTC).timestamp():.0f}")),
    "serial numbers": text(rows(lambda t: f"{(t - datetime(1899, 12, 30)) / timedelta(1):.5f}")),
    "drifting clock": text(rows(lambda t: str(t + timedelta(seconds=t.hour % 5 - 2)))),
}


@pytest.mark.parametrize("habit", SAME)
def test_a_habit_gives_the_clean_result(save, habit):
    path = save(SAME[habit])
    assert_clean(read(path))
    if habit != "hour 24":
        assert_clean(as_suggested(path))


@pytest.mark.parametrize("pack", [gzip, bz2, lzma])
def test_compressed_files(save, pack):
    suffix = {gzip: "GZ", bz2: "bz2", lzma: "xz"}[pack]
    packed = pack.compress(text().encode())
    assert_clean(read(save(packed, f"m.csv.{suffix}")))
    with pytest.raises(InputError, match="cannot read"):
        read(save(packed[:-20], f"cut.csv.{suffix}"))


def test_a_zip_archive(tmp_path):
    with zipfile.ZipFile(tmp_path / "m.zip", "w") as archive:
        archive.writestr("export/m.csv", text())
        archive.writestr("__MACOSX/._m.csv", "x")
    assert_clean(read(tmp_path / "m.zip"))


def test_parquet(tmp_path):
    frame = pl.DataFrame(
        {"meter": np.repeat(METERS, HOURS), "time": TIMES * 2, "kwh": VALUES.ravel()}
    )
    for zone in (None, "Asia/Seoul"):
        zoned = frame.with_columns(pl.col("time").dt.replace_time_zone(zone))
        with (tmp_path / "m [1].parquet").open("wb") as file:
            zoned.write_parquet(file)
        assert_clean(read(tmp_path / "m [1].parquet"))


def test_xlsx(tmp_path):
    path = tmp_path / "m.xlsx"
    with xlsxwriter.Workbook(path, {"default_date_format": "dd/mm/yy hh:mm"}) as book:
        book.add_worksheet("Notes").write_column(0, 0, ["Read", "me"])
        for name in ("March", "April"):
            sheet = book.add_worksheet(name)
            sheet.write(0, 0, "Meter export")
            for at, row in enumerate(rows(lambda time: time, float)):
                sheet.write_row(at + 2, 1, row)
        sheet.write(7, 3, "broken")
    with pytest.raises(InputError, match=r"data\.sheet"):
        read(path)
    assert_clean(read(path, sheet="March"))
    with pytest.raises(InputError, match="row 8: 'broken'"):
        read(path, sheet="April")


@pytest.mark.parametrize("mark", ["", "NA", "n/a", "NaN", "Null", "-", "?", "#N/A", "-9999"])
def test_a_missing_mark_is_a_gap(save, mark):
    expected = VALUES.copy()
    expected[0, 4] = np.nan
    assert_clean(read(save(changed(5, 2, mark))), expected)


def test_negative_readings_are_kept(save):
    table = rows()
    table[1][2], table[2][2] = "-999", "\u22120.5"
    assert read(save(text(table))).values[0, :2].tolist() == [-999, -0.5]


ONLY_MARCH_12 = rows(lambda time: time.strftime("%d/%m/%Y %H:%M"), times=TIMES[:24])
THREE_DIGITS = rows(number=lambda value: f"1.{int(value) % 1000:03}")
UNCLEAR = [
    (text(ONLY_MARCH_12), "line 2: .*03-12 or 2023-12-03.*date_order", {"date_order": "dmy"}),
    (text(THREE_DIGITS, ";"), "line 2: .*data.decimal", {"decimal": "."}),
    (changed(9, 2, "1,5"), "line 10: .*decimal comma", {"missing": "1,5"}),
    (changed(9, 2, "about 5"), "line 10: 'about 5'.*data.missing", {"missing": "About 5"}),
    (changed(1, 2, "inf"), "line 2: 'inf'", {"missing": "inf"}),
    (changed(9, 1, str(TIMES[7])), "line 10: .*line 9.*data.repeated", {"repeated": "mean"}),
    (changed(9, 1, "2023-02-30 08:00"), "line 10: .*not a date", None),
    (changed(1, 1, "soon"), "line 2: 'soon'", None),
    (changed(96, 1, "soon"), "line 97: 'soon'", None),
    (changed(9, 1, "2023-03-12 25:00"), "line 10: .*not a time of day", None),
    (changed(9, 1, "2023-03-12 08:20"), "line 10: .*off the grid of 1h", None),
    (changed(9, 1, "2023-03-12 08:00Z"), "line 2: .*no time zone", None),
    (changed(9, 1, ""), "line 10: the time column 'time' is empty", None),
    (changed(9, 0, ""), "line 10: the meter column 'meter' is empty", None),
    (changed(9, 0, "a\x1b[0m"), "line 10: .*control character", None),
    (changed(9, 2, "1#5").replace("#", ","), "line 10: .*more cells than the header", None),
    (changed(9, 2, '"5'), "line 10: a quotation mark", None),
    (changed(0, 2, "power"), "data.value = 'kwh' is not a column", {"value": "power"}),
    (text(rows(lambda t: str(TIMES.index(t)))), "line 2: .*data.time_step", {"time_step": "1h"}),
    (changed(9, 2, "3.4e38"), "line 10: '3.4e38'", None),
    (text(separator=" ").replace('"', ""), "data.separator", None),
    (text([HEAD]), "no data rows", None),
    ("", "is empty", None),
    (bytes(range(256)) * 9, "does not look like text", None),
]  # fmt: skip


@pytest.mark.parametrize(("content", "message", "setting"), UNCLEAR, ids=[u[1] for u in UNCLEAR])
def test_what_is_unclear_is_named_with_its_line_and_its_setting(save, content, message, setting):
    path = save(content)
    with pytest.raises(InputError, match=message):
        read(path)
    if setting:
        assert read(path, **setting).meters == METERS


def test_line_numbers_count_blank_lines_and_breaks_inside_cells(save):
    table = [[*HEAD, "note"], *([*row, "a\nb"] for row in BODY)]
    table[3][2] = "oops"
    with pytest.raises(InputError, match="line 8: 'oops'"):
        read(save("Title\n\n" + text(table)))


def test_damage_never_crashes_and_never_moves_another_reading(tmp_path):
    clean = text().encode()

    @given(st.integers(len("meter,time,kwh\n"), len(clean) - 1), st.binary(max_size=3))
    def damage(at, junk):
        (tmp_path / "m.csv").write_bytes(clean[:at] + junk + clean[at + 1 :])
        try:
            check(tmp_path / "m.csv", DataSettings())
            grid = read(tmp_path / "m.csv")
        except InputError:
            return
        assert np.isin(VALUES, grid.values).sum() >= VALUES.size - 2

    damage()


# --- Layouts


def test_a_table_with_no_header(save):
    path = save(text(BODY))
    assert_clean(read(path, meter="column_1", time="column_2", value="column_3"))
    assert_clean(as_suggested(path))


@pytest.mark.parametrize("corner", ["time", ""])
def test_a_column_a_meter(save, corner):
    body = [[str(time), *map(str, pair)] for time, pair in zip(TIMES, VALUES.T, strict=True)]
    path = save("Export\n" + text([[corner, "1001", "1002"], *body]))
    assert_clean(as_suggested(path), meters=["1001", "1002"])


def test_a_file_a_meter(save):
    save("notes", "in/README.txt")
    save(text([["Time", "kWh"], *(row[1:] for row in BODY[:HOURS])]), "in/007.csv")
    second = text([["kwh", "time"], *(row[:0:-1] for row in BODY[HOURS:])], ";")
    folder = save(gzip.compress(second.encode()), "in/Müller.csv.gz").parent
    assert_clean(as_suggested(folder))
    save(text([["time", "kw"], BODY[0][1:]]), "in/third.csv")
    with pytest.raises(InputError, match=r"third\.csv has no column 'kWh'"):
        read(folder, meter=None)


@pytest.mark.parametrize(
    ("names", "cells"),
    [
        (["date", "start"], lambda t: [f"{t:%d.%m.%Y}", f"{t:%H:%M}"]),
        (["date", "interval"], lambda t: [f"{t:%Y%m%d}", f"{t:%H}:00-{t.hour + 1}:00"]),
        (["date", "hour"], lambda t: [f"{t:%Y-%m-%d}", str(t.hour + 1)]),
        (["year", "month", "day", "hour"], lambda t: f"{t:%Y %m %d %H}".split()),
    ],
)
def test_time_in_several_columns(save, names, cells):
    body = [[meter, *cells(datetime.fromisoformat(time)), kwh] for meter, time, kwh in BODY]
    assert_clean(as_suggested(save(text([["meter", *names, "kwh"], *body]))))


@pytest.mark.parametrize("reverse", [False, True])
def test_ausgrids_layout(save, reverse):
    labels = [f"{half // 2 % 24}:{half % 2 * 30:02}" for half in range(1, 49)]
    head = ["Customer", "Generator Capacity", "Postcode", "Consumption Category", "date"]
    body = [
        [customer, "3.78", "2076", category, f"{12 + day}/03/2023", *map(str, halves * factor), ""]
        for customer, values in zip("12", VALUES, strict=True)
        for day, halves in enumerate(np.repeat(values / 2, 2).reshape(2, 48))
        for category, factor in [("CL", 0), ("GC", 1), ("GG", 3)]
        if (customer, category) != ("2", "CL")
    ]
    table = [row[:: -1 if reverse else 1] for row in [[*head, *labels, "Row Quality"], *body]]
    path = save("2012-2013 Solar home electricity data" + "," * 53 + "\n" + text(table))
    suggested = check(path, DataSettings()).suggested
    assert (suggested["meter"], suggested["where"]) == ("Customer", {head[3]: ["GC"]})
    hourly = DataSettings(**suggested, resample="1h", quantity="energy")
    assert_clean(read_grid(path, hourly), meters=["1", "2"])


# --- Time


def zurich(start, stamp):
    times = [(start + timedelta(hours=h)).astimezone(ZoneInfo("Europe/Zurich")) for h in range(48)]
    return rows(stamp, times=times)


@pytest.mark.parametrize(
    "day", [datetime(2023, 3, 25, tzinfo=UTC), datetime(2023, 10, 28, 5, tzinfo=UTC)]
)
def test_clock_changes_lose_no_reading(save, day):
    head, *wall = zurich(day, "{:%F %R}".format)
    for table, zone in [
        (zurich(day, datetime.isoformat), None),
        (zurich(day, "{:%F %R %Z}".format), None),
        (zurich(day, lambda t: f"{t.astimezone(UTC):%FT%R}Z"), "Europe/Zurich"),
        ([head, *wall], "Europe/Zurich"),
        ([head, *wall[::-1]], "Europe/Zurich"),
    ]:
        grid = read(save(text(table)), timezone=zone)
        assert np.array_equal(grid.values, VALUES)
        assert grid.tell(0) == f"{day + timedelta(hours=1):%FT%T}"


def test_a_repeated_hour_asks_for_the_time_zone(save):
    path = save(text(zurich(datetime(2023, 10, 28, tzinfo=UTC), "{:%F %R}".format)))
    with pytest.raises(InputError, match=r"data\.timezone"):
        read(path)


def test_stamps_with_no_year_may_pass_new_year(save):
    times = [datetime(2023, 12, 31) + timedelta(hours=hour) for hour in range(HOURS)]
    grid = read(save(text(rows("{:%m/%d %H:%M}".format, times=times))), year=2023)
    assert grid.tell(0) == "2023-12-31T00:00:00" and np.array_equal(grid.values, VALUES)


def test_resampling_adds_energy_averages_power_and_keeps_gaps(save):
    path, blocks = save(changed(5, 2, "")), VALUES.reshape(2, -1, 3).copy()
    blocks[0, 1, 1] = np.nan
    np.testing.assert_allclose(read(path, resample="3h").values, blocks.sum(axis=2))
    np.testing.assert_allclose(read(path, resample="3h", unit="kW").values, blocks.mean(axis=2))
    with pytest.raises(InputError, match=r"data\.quantity"):
        read(path, resample="3h", unit="units")
    with pytest.raises(InputError, match="read every 1h"):
        read(path, resample="30min")


def test_stamps_that_end_their_intervals(save):
    path = save(text(rows(lambda time: f"{time:%F} {time.hour + 1}:00")))
    with pytest.raises(InputError, match=r"line 25: .*data\.stamps"):
        read(path, resample="1d")
    daily = read(path, resample="1d", stamps="end")
    np.testing.assert_allclose(daily.values, VALUES.reshape(2, 2, 24).sum(axis=2))
    assert_clean(as_suggested(path))


def test_meters_with_different_steps_need_resampling(save):
    halves = [
        [meter, str(datetime.fromisoformat(time) + timedelta(minutes=late)), str(float(kwh) / 2)]
        for meter, time, kwh in BODY[:HOURS]
        for late in (0, 30)
    ]
    path = save(text([HEAD, *halves, *BODY[HOURS:]]))
    with pytest.raises(InputError, match=r"'Müller' is read every 1h.*data\.resample"):
        read(path)
    assert_clean(read(path, resample="1h"))


def test_the_test_boundary_is_a_time_of_the_data(save):
    settings = DataSettings(**LONG, test_from="2023-03-13")
    assert read_meters(save(text()), settings).test_from == 24
    with pytest.raises(InputError, match="must be a date"):
        read_meters(save(text()), DataSettings(**LONG, test_from=24))


@pytest.mark.parametrize(("row", "name"), [(9, "7"), (9, "7.0"), (60, "MÜLLER.")])
def test_one_meter_under_two_spellings_is_not_silently_two_clients(save, row, name):
    path = save(changed(row, 0, name))
    with pytest.raises(InputError, match=rf"line {row + 1}: .*data\.similar_names"):
        read(path)
    assert_clean(read(path, similar_names="same"))
    assert len(read(path, similar_names="different").meters) == 3


# --- Limits


def test_a_file_past_the_limit_is_refused_without_being_read(tmp_path):
    with (tmp_path / "big.csv").open("wb") as file:
        file.truncate(100 * files.MOST_BYTES)
    (tmp_path / "bomb.csv.gz").write_bytes(gzip.compress(bytes(2**24)) * 4000)
    (tmp_path / "tall.csv.gz").write_bytes(gzip.compress(b"1,2\n" * 10**6) * 21)
    with xlsxwriter.Workbook(tmp_path / "stray.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write("A1", 1)
        sheet.write("XFD1048576", 1)
    for path in tmp_path.iterdir():
        with pytest.raises(InputError, match=r"past the limit of [\d,]+ (bytes|rows|cells)"):
            read(path)


def test_a_stray_date_cannot_exhaust_memory(save):
    table = rows(lambda time: str(START + (time - START) / 3600))
    table[9][1] = "2093-03-12 00:00:00"
    with pytest.raises(InputError, match=r"line 10: .*past the limit"):
        read(save(text(table)))
