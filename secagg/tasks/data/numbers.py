"""Numbers, in either decimal style, and the marks for a missing one."""

import re
import unicodedata
from typing import Literal

import polars as pl

Decimal = Literal[".", ","]

MISSING_MARKS = frozenset(
    {"na", "n/a", "n.a.", "n. a.", "nan", "nat", "null", "none", "nil", "missing", "no data"}
    | {"<na>", "\\n", "#n/a", "#n/a n/a", "#na", "#nv", "-nan", "k.a.", "nd", "n/d", "n/e"}
    | {"-", "--", "---", "\N{EN DASH}", "\N{EM DASH}", "?", ".", "..", "..."}
    | {"#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"}
)
# Loggers write these for a missing reading. They count only where nothing else is negative.
SENTINELS = (-999.0, -999.9, -999.99, -9999.0, -9999.9, -9999.99, -99999.0, -999999.0)
_LARGEST = 1e30


def _pattern(decimal: Decimal) -> str:
    mark, other = re.escape(decimal), re.escape("," if decimal == "." else ".")
    grouped = rf"[1-9]\d{{0,2}}([{other} '\u2019]\d{{3}})+|[1-9]\d?(,\d\d)+,\d{{3}}"
    return rf"^[+\-\u2212]?(({grouped}|\d+)({mark}\d*)?|{mark}\d+)([eE][+-]?\d+)?$"


_PATTERNS: dict[Decimal, str] = {".": _pattern("."), ",": _pattern(",")}
_EITHER = re.compile("|".join(_PATTERNS.values()))


def looks_like_number(cell: str) -> bool:
    return bool(_EITHER.match(unicodedata.normalize("NFKC", cell)))


def fits(cells: pl.Series, decimal: Decimal) -> pl.Series:
    return cells.str.contains(_PATTERNS[decimal])


def plain_digits(cells: pl.Series) -> pl.Series:
    """Full-width digits and no-break spaces become plain ones."""
    is_ascii = cells.str.len_bytes().sum() == cells.str.len_chars().sum()
    return cells if is_ascii else cells.str.normalize("NFKC")


def parse(cells: pl.Series, decimal: Decimal) -> pl.Series:
    """Null where a cell is not a number in this style, or is too large to be a reading."""
    values = cells.cast(pl.Float64, strict=False)
    if decimal == "," or values.null_count() > cells.null_count():
        cells = plain_digits(cells)
        marks = {" ": "", "'": "", "\u2019": "", "\u2212": "-", ",": "", ".": "", decimal: "."}
        values = cells.str.replace_many(marks).cast(pl.Float64, strict=False)
        values = values.set(~fits(cells, decimal).fill_null(False), None)
    return values.set(~(values.abs() < _LARGEST).fill_null(False), None)
