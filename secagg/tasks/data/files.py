"""Opening a data file, within limits, as rows of text cells."""

import bz2
import csv
import gzip
import io
import itertools
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import chardet
import clevercsv
import polars as pl
from python_calamine import CalamineError, CalamineWorkbook

from secagg.errors import InputError
from secagg.tasks.data.settings import DataSettings

MOST_BYTES, MOST_ROWS, MOST_CELLS, MOST_COLUMNS = 512 * 2**20, 20_000_000, 60_000_000, 20_000
# The rows in which the header and the separator are looked for.
HEAD_ROWS = 200
_SNIFFED_CHARACTERS = 50_000
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *(f"cp{page}" for page in range(1250, 1258)),
    *("cp932", "cp949", "gb18030", "big5"),
)
_WORKBOOKS, _PARQUET = (".xlsx", ".xlsm"), (".parquet", ".pq")


def _only_member(path: Path) -> IO[bytes]:
    archive = zipfile.ZipFile(path)
    names = [name for name in archive.namelist() if not re.search(r"/$|(^|/)(\.|__MACOSX)", name)]
    if len(names) != 1:
        raise InputError(f"{path.name} holds {len(names)} files; unpack it, and give the folder")
    return archive.open(names[0])


_UNPACK: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zip": _only_member,
}
SUFFIXES = (".csv", ".tsv", ".txt", *_WORKBOOKS, *_PARQUET, *_UNPACK)
_UNREADABLE = (
    *(OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile),
    *(csv.Error, CalamineError, pl.exceptions.PolarsError, pl.exceptions.PanicException),
)


@dataclass
class Allowance:
    """What has been used of the limits. The files of a folder share one."""

    used: dict[str, int] = field(default_factory=lambda: {"bytes": 0, "rows": 0, "cells": 0})

    def take(self, path: Path, what: str, amount: int) -> None:
        limit = {"bytes": MOST_BYTES, "rows": MOST_ROWS, "cells": MOST_CELLS}[what]
        self.used[what] += amount
        if self.used[what] > limit:
            raise InputError(f"{path.name} takes the data past the limit of {limit:,} {what}")

    def take_table(self, path: Path, rows: int, columns: int) -> None:
        if columns > MOST_COLUMNS:
            raise InputError(f"{path.name} is past the limit of {MOST_COLUMNS:,} columns")
        self.take(path, "rows", rows)
        self.take(path, "cells", rows * columns)


@dataclass(frozen=True)
class Sheet:
    """Every row of a file, titles and all. Cells are trimmed, and empty ones are null."""

    cells: pl.DataFrame
    lines: pl.Series
    # How the file was read, for the user.
    format: dict[str, str]
    # Parquet names its columns itself.
    names: list[str] | None = None


def read_sheet(path: Path, settings: DataSettings, allowance: Allowance) -> Sheet:
    suffix = path.suffix.lower()
    if suffix in (".xls", ".xlsb", ".ods", ".numbers"):
        raise InputError(f"{path.name}: save this workbook as .xlsx or .csv")
    try:
        if suffix in _PARQUET:
            return _parquet(path, allowance)
        if suffix in _WORKBOOKS:
            return _workbook(path, settings, allowance)
        return _delimited(path, settings, allowance)
    except _UNREADABLE as error:
        cause = getattr(error, "strerror", None) or str(error).partition("\n")[0][:200]
        raise InputError(f"cannot read {path}: {cause}") from None


def _sheet(cells: pl.DataFrame, lines: pl.Series, names: list[str] | None, **how: str) -> Sheet:
    # A quote is left over where a space follows the separator.
    trimmed = pl.all().str.strip_chars(' \t\r\n\x00\x1a\xa0\u202f\u200b\u3000\ufeff"')
    return Sheet(cells.select(trimmed.replace("", None)), lines.alias("line"), how, names)


def _counting(first: int, count: int) -> pl.Series:
    return pl.int_range(first, first + count, dtype=pl.UInt32, eager=True)


def _parquet(path: Path, allowance: Allowance) -> Sheet:
    allowance.take(path, "bytes", path.stat().st_size)
    # As a file object, so that a name with brackets is not taken for a pattern or an address.
    with path.open("rb") as file:
        scan = pl.scan_parquet(file)
        schema = scan.collect_schema()
        allowance.take_table(path, scan.select(pl.len()).collect().item(), len(schema))
        if nested := [name for name, kind in schema.items() if kind.is_nested()]:
            raise InputError(f"{path.name}: the column {nested[0]!r} holds lists or records")
        cells = scan.select(pl.all().cast(pl.String)).collect()
    return _sheet(cells, _counting(1, len(cells)), cells.columns, format="Parquet")


def _workbook(path: Path, settings: DataSettings, allowance: Allowance) -> Sheet:
    with zipfile.ZipFile(path) as archive:
        allowance.take(path, "bytes", sum(member.file_size for member in archive.infolist()))
        # A sheet is loaded as a full rectangle, so one stray cell far away could exhaust memory.
        for name in filter(re.compile(r"xl/worksheets/[^/]+\.xml").fullmatch, archive.namelist()):
            head = archive.open(name).read(4096)
            if corner := re.search(rb'dimension ref="\w+:([A-Z]{1,3})(\d+)"', head):
                columns = sum((c - 64) * 26**i for i, c in enumerate(reversed(corner[1])))
                Allowance().take_table(path, int(corner[2]), columns)
    book = CalamineWorkbook.from_path(path)
    sheets = {
        name: book.get_sheet_by_name(name, load_merged_cells=False) for name in book.sheet_names
    }
    tables = [name for name, sheet in sheets.items() if sheet.height > 1 and sheet.width > 1]
    name = settings.sheet or (tables or book.sheet_names)[0]
    if name not in sheets or (len(tables) > 1 and not settings.sheet):
        raise InputError(
            f"{path.name} has the sheets {list(sheets)}; set data.sheet to one of them"
        )
    rows = sheets[name].to_python(skip_empty_area=False)
    allowance.take_table(path, len(rows), len(rows[0]) if rows else 0)
    columns_of_text = [list(map(_cell_text, column)) for column in zip(*rows, strict=True)]
    schema = {str(index): pl.String for index in range(len(columns_of_text))}
    cells = pl.DataFrame(columns_of_text, schema, orient="col")
    return _sheet(cells, _counting(1, len(rows)), None, format="xlsx", sheet=name)


def _cell_text(cell: Any) -> str:
    if isinstance(cell, float):
        return repr(cell).removesuffix(".0")
    if hasattr(cell, "total_seconds"):  # A time of day from 24:00 on is stored as a duration.
        minutes, seconds = divmod(round(cell.total_seconds()), 60)
        return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    return str(cell)


def _text(path: Path, settings: DataSettings, allowance: Allowance) -> tuple[bytes, str]:
    """The file as UTF-8 with plain line ends, and the encoding that it had."""
    unpack = _UNPACK.get(path.suffix.lower())
    if not unpack:
        Allowance().take(path, "bytes", path.stat().st_size)
    raw = bytearray()
    with unpack(path) if unpack else path.open("rb") as file:
        while chunk := file.read(2**24):
            allowance.take(path, "bytes", len(chunk))
            raw += chunk
    encoding = settings.encoding or chardet.detect(
        raw, max_bytes=len(raw) + 1, include_encodings=_ENCODINGS, no_match_encoding="cp1252"
    )["encoding"]  # fmt: skip
    if encoding is None:
        raise InputError(
            f"{path.name} does not look like text. Its name must end in one of {SUFFIXES} to "
            "match its format; if it is text, set data.encoding"
        )
    try:
        text = raw.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path.name}, line {line}: not {encoding} text; set data.encoding"
        ) from None
    del raw
    data = text.encode()
    if b"\r" in data:
        data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return data, encoding.lower()


def _delimited(path: Path, settings: DataSettings, allowance: Allowance) -> Sheet:
    data, encoding = _text(path, settings, allowance)
    line_count = data.count(b"\n") + 1
    Allowance().take(path, "rows", line_count)
    head = b"".join(itertools.islice(io.BytesIO(data), HEAD_ROWS + (settings.header_line or 0)))
    text = head.decode().replace("\0", "")
    separator: str | None = settings.separator
    if separator is None and text.strip():
        sample = "".join(text[-_SNIFFED_CHARACTERS:].splitlines(keepends=True)[-60:])
        dialect = clevercsv.Sniffer().sniff(sample, delimiters=",;\t|")
        separator = dialect and dialect.delimiter
    separator = separator or ","
    width = max(map(len, csv.reader(io.StringIO(text), delimiter=separator)), default=0)
    allowance.take_table(path, line_count, width)

    # Spare columns catch a row with more cells than the rows at the top.
    first_line = separator.join(map(str, range(width + 2))).encode() + b"\n"
    data = first_line + data
    try:
        cells = pl.read_csv(
            data, separator=separator, infer_schema=False, truncate_ragged_lines=True
        )
    except pl.exceptions.ComputeError:
        raise InputError(_quote_problem(path, data)) from None
    lines = _counting(1, len(cells))
    if len(cells) < line_count - data.endswith(b"\n"):
        breaks = cells.select(pl.sum_horizontal(pl.all().str.count_matches("\n", literal=True)))
        lines += breaks.to_series().cum_sum().shift(fill_value=0)
        if breaks.to_series().max() > 20:  # type: ignore[operator]
            raise InputError(_quote_problem(path, data))
    del data
    return _sheet(cells, lines, None, format="CSV", encoding=encoding, separator=separator)


def _quote_problem(path: Path, data: bytes) -> str:
    odd = (number for number, line in enumerate(io.BytesIO(data)) if line.count(b'"') % 2)
    where = f", line {number}" if (number := next(odd, None)) else ""
    return f"{path.name}{where}: a quotation mark is not closed, or stands inside a value"
