"""What a column's name says about it."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Literal

from secagg.tasks.data.settings import DAY, HOUR, MINUTE, WEEK

METER_WORDS = frozenset(
    {"meter", "id", "customer", "household", "client", "consumer", "site", "plant", "building"}
    | {"vid", "lclid", "mpan", "nmi", "cups", "pod", "esiid", "dataid", "meterid", "account"}
    | {"home", "house", "user", "zone", "zähler", "zählpunkt", "compteur", "serial"}
)
TIME_WORDS = frozenset(
    {"time", "date", "datetime", "timestamp", "stamp", "tstp", "ts", "epoch", "utc", "step", "t"}
    | {"zeit", "datum", "fecha", "week", "day", "hour", "minute", "period", "interval", "slot"}
)
# Words for the column of readings, best first.
VALUE_WORDS = (
    {"sum", "total", "facility"},
    {"kwh", "wh", "mwh", "consumption", "usage", "gc", "verbrauch"},
    {"energy", "load", "demand", "power", "kw", "mw", "value", "reading", "wert"},
)
STEP_OF_WORD = {"week": WEEK, "day": DAY, "hour": HOUR, "minute": MINUTE, "second": 1}
_TOTAL = re.compile(
    r"(grand |sub)?(totals?|totale|sum|summe|gesamt|suma|average|mean|合計|合计|합계)\W*", re.I
)
_UNIT = re.compile(r"(?<![a-z])([kmg]?)(wh|w|varh|var|vah|va)(?![a-z])")


def words(name: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", name))
    return re.findall(r"\d+|[^\W\d_]+", spaced.casefold())


def says(name: str, vocabulary: frozenset[str] | set[str]) -> bool:
    return not vocabulary.isdisjoint([*words(name), "".join(words(name))])


def is_identifier(name: str) -> bool:
    """Names a column of meters, as "Meter ID" does and "Meter 7" and "Site kWh" do not."""
    quantity = unit_in(name) or any(says(name, each) for each in VALUE_WORDS)
    return says(name, METER_WORDS) and not quantity and not re.search(r"\d", name)


def is_total(text: str) -> bool:
    return bool(_TOTAL.fullmatch(text))


def matching(wanted: str, names: Sequence[str]) -> list[str]:
    """The same name; or else one that differs only in case and spacing; or else in word order."""
    for key in (str, lambda name: "".join(words(name)), lambda name: sorted(words(name))):
        if found := [name for name in names if key(name) == key(wanted) and key(name)]:
            return found
    return []


def unit_in(name: str) -> tuple[str, Literal["energy", "power"]] | None:
    match = _UNIT.search(unicodedata.normalize("NFKC", name).casefold())
    if not match:
        return None
    prefix = match[1] if match[1] == "k" else match[1].upper()
    base = {"w": "W", "va": "VA", "var": "var"}[match[2].removesuffix("h")]
    energy = match[2].endswith("h")
    return prefix + base + "h" * energy, "energy" if energy else "power"
