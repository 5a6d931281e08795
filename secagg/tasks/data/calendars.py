"""Reading one date or one time of day. Nothing here guesses between day and month."""

import re
import unicodedata
from dataclasses import dataclass
from datetime import date, datetime
from functools import lru_cache

from secagg.tasks.data.settings import DAY, HOUR, MINUTE

# Where the time of day begins in a stamp. Polars and Python read this pattern alike.
CLOCK_PART = r"(?:^|[T\s_,:])\d{1,2}(?::\d\d|\s?[AaPp][Mm]).*$"
# Dates with no year are put in this one. It is a leap year, and no meter is that old.
NO_YEAR = 1904

_PLAIN = ("%Y %m %d", "%Y %b %d", "%d %b %Y", "%b %d %Y", "%d %b %y", "%b %d %y", "%d %b", "%b %d")
_FORMATS = {
    "ymd": ("%y %m %d", "%m %d"),
    "dmy": ("%d %m %Y", "%d %m %y", "%d %m"),
    "mdy": ("%m %d %Y", "%m %d %y", "%m %d"),
}
ORDERS = tuple(_FORMATS)
_DATE_MARKS = r"[\s,./\-年月日년월일]+"
_CLOCK = re.compile(
    r"[T\s_,:]*(?P<h>\d{1,2})(?::(?P<m>\d\d)(?::(?P<s>\d\d(?:[.,]\d+)?))?)?\s*(?P<half>[AP]M)?\s*"
    r"(?P<name>[A-Z]{1,4})?\s*(?:(?P<sign>[+-])(?P<zh>\d\d?)(?::?(?P<zm>\d\d))?)?"
    # An interval is stamped with its start.
    r"(?:\s+[-\u2013]\s+.*)?"
)
_SUMMER = re.compile(r"[A-Z]+DT|BST|[CEW]EST|MESZ")


@lru_cache(maxsize=2**16)
def read_date(text: str, order: str) -> date | None:
    text = unicodedata.normalize("NFKC", text).strip().lower()
    text = re.sub(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?<=\d)(st|nd|rd|th)\b", "", text)
    if compact := re.fullmatch(r"((?:19|20)\d\d)(\d\d)(\d\d)", text):
        text = " ".join(compact.groups())
    text = re.sub(r"(?<![a-z])([a-z]{3})[a-z]{0,6}", r" \1 ", text)
    text = re.sub(_DATE_MARKS, " ", text).strip()
    if not re.fullmatch(r"\w{1,4}( \w{1,4}){1,2}", text):
        return None
    for pattern in (*_PLAIN, *_FORMATS[order]):
        if pattern.count(" ") != text.count(" "):
            continue
        padding = ("", "") if "y" in pattern.lower() else (f" {NO_YEAR}", " %Y")
        try:
            return datetime.strptime(text + padding[0], pattern + padding[1]).date()
        except ValueError:
            continue
    return None


@dataclass(frozen=True)
class Clock:
    seconds: int
    # East of UTC. A zone's name gives only whether it is summer time, so `exact` is False.
    offset: int | None = None
    exact: bool = False


@lru_cache(maxsize=2**17)
def read_clock(text: str) -> Clock | None:
    text = re.sub(r"([AP])\.M\.", r"\1M", unicodedata.normalize("NFKC", text).upper())
    match = _CLOCK.fullmatch(text)
    if not match or not (match["m"] or match["half"]):
        return None
    hour, minute = int(match["h"]), int(match["m"] or 0)
    second = float((match["s"] or "0").replace(",", "."))
    if match["half"]:
        if hour > 12:
            return None
        hour = hour % 12 + 12 * (match["half"] == "PM")
    seconds = hour * HOUR + minute * MINUTE + round(second)
    if minute > 59 or second >= 61 or seconds > DAY:
        return None
    if match["sign"]:
        offset = int(match["zh"]) * HOUR + int(match["zm"] or 0) * MINUTE
        return Clock(seconds, offset if match["sign"] == "+" else -offset, exact=True)
    if match["name"] in ("Z", "UTC"):
        return Clock(seconds, 0, exact=True)
    if match["name"] and match["name"] not in ("H", "UHR"):
        return Clock(seconds, HOUR if _SUMMER.fullmatch(match["name"]) else 0)
    return Clock(seconds)


def split_stamp(cell: str) -> tuple[str, str]:
    match = re.search(CLOCK_PART, cell)
    return (cell[: match.start()], match[0]) if match else (cell, "")


def looks_like_date(cell: str) -> bool:
    """With or without a time of day."""
    day, clock = split_stamp(cell)
    if len(cell) > 80 or (clock and not read_clock(clock)):
        return False
    return any(read_date(day, order) for order in ORDERS)


def looks_like_clock(cell: str) -> bool:
    return len(cell) < 40 and read_clock(cell) is not None
