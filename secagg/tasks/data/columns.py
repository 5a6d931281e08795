"""The kind of each column, and its numbers."""

from functools import cached_property

import polars as pl

from secagg.tasks.data import names, numbers
from secagg.tasks.data.header import Kind, common_kind
from secagg.tasks.data.numbers import Decimal
from secagg.tasks.data.table import Table

_SAMPLE = 41


class Columns:
    def __init__(self, table: Table) -> None:
        self.table = table
        self._numbers: dict[str, tuple[pl.Series, pl.Series]] = {}
        self._styles: dict[str, set[Decimal]] = {}

    def present(self, name: str) -> pl.Series:
        """The column's text, with null for each mark of a missing value."""
        cells, marks = self.table.cells[name], self.table.missing_marks
        suspects = cells
        if not self.table.settings.missing:
            if name in self._plain:
                return cells
            suspects = cells.filter(cells.cast(pl.Float64, strict=False).fill_nan(None).is_null())
        suspects = suspects.filter(suspects.str.len_bytes() <= max(len(m.encode()) for m in marks))
        suspects = suspects.unique()
        found = suspects.filter(suspects.str.to_lowercase().is_in(list(marks)))
        return cells.replace(found.to_list(), None) if len(found) else cells

    @cached_property
    def _plain(self) -> set[str]:
        """Columns in which every cell is a number as programs write them, which is the rule."""
        is_plain = pl.all().cast(pl.Float64, strict=False).is_finite().sum() == pl.all().count()
        return {
            name for name, (plain,) in self.table.cells.select(is_plain).to_dict().items() if plain
        }

    @cached_property
    def kinds(self) -> dict[str, Kind]:
        return {name: self._kind(name) for name in self.table.cells.columns}

    def of_kind(self, *kinds: Kind) -> list[str]:
        return [name for name, kind in self.kinds.items() if kind in kinds]

    def _kind(self, name: str) -> Kind:
        marks = self.table.missing_marks
        kind = common_kind(_spread(self.table.cells[name]), marks)
        if kind == "empty":
            kind = common_kind(_spread(self.present(name)), marks)
        if kind == "number" and names.is_identifier(name):
            # Some meters' names are all digits and some are not. None of them is damaged.
            return "number" if numbers.fits(self.table.cells[name], ".").all() else "text"
        return kind

    def numbers(self, name: str) -> pl.Series:
        """Null for a missing value. Raises at a cell that is neither that nor a number."""
        values, unreadable = self.numbers_leniently(name)
        if len(unreadable):
            raise self.table.error(
                unreadable[0],
                f"{self.table.cells[name][unreadable[0]]!r:.60} in the column {name!r} is not a "
                f"number ({len(unreadable)} such cell(s)). If it marks a missing reading, list it "
                "in data.missing; else correct it, or set data.decimal",
            )
        return values

    def numbers_leniently(self, name: str) -> tuple[pl.Series, pl.Series]:
        """The numbers, and the rows whose cells are unreadable."""
        if name not in self._numbers:
            cells = self.present(name)
            values = numbers.parse(cells, self._decimal(name))
            unreadable = (values.is_null() & cells.is_not_null()).arg_true()
            negative = values.filter(values < 0)
            marked = negative.filter(negative.is_in(numbers.SENTINELS))
            if len(marked) and (len(marked) == len(negative) or self.table.settings.step):
                is_marked = values.is_in(numbers.SENTINELS).fill_null(False)
                self.table.note(
                    is_marked.arg_max() or 0,
                    f"took {marked[0]:g} in {name!r} as missing, {len(marked)} time(s)",
                )
                values = values.set(is_marked, None)
            self._numbers[name] = values, unreadable
        return self._numbers[name]

    def _style(self, name: str) -> set[Decimal]:
        """The decimal marks that some cell of the column proves, by fitting only one style."""
        if name not in self._styles:
            cells = self.present(name) if self.table.settings.missing else self.table.cells[name]
            # The first cells usually settle it. A later one in the other style fails to parse.
            for part in (cells.head(1000), cells):
                part = numbers.plain_digits(part)
                point, comma = numbers.fits(part, "."), numbers.fits(part, ",")
                proofs: dict[Decimal, pl.Series] = {".": point & ~comma, ",": comma & ~point}
                self._styles[name] = {mark for mark, proof in proofs.items() if proof.any()}
                if self._styles[name]:
                    break
        return self._styles[name]

    @cached_property
    def _file_style(self) -> set[Decimal]:
        return set().union(*map(self._style, self.of_kind("number")))

    @cached_property
    def _points_are_doubtful(self) -> bool:
        """Not where numbers are stored as such; nor, as a rule, where commas part the cells."""
        separator = self.table.format.get("separator")
        if separator != ",":
            return separator is not None
        return any("," in self._style(n) for n in self.of_kind("number") if n not in self._plain)

    def _decimal(self, name: str) -> Decimal:
        table, cells = self.table, self.table.cells[name]
        if table.settings.decimal:
            return table.settings.decimal
        if table.settings.step:
            if table.format.get("separator", ",") != "," or cells.str.contains(",").any():
                raise table.error(0, "with data.step, this file needs data.decimal too")
            return "."
        if name in self._plain and not self._points_are_doubtful:
            return "."
        style = self._style(name)
        if len(style) == 2:
            row = (~numbers.fits(cells, ".") & numbers.fits(cells, ",")).arg_max() or 0
            raise table.error(
                row,
                f"{cells[row]!r} has a decimal comma, but other cells of {name!r} have a decimal "
                "point. Correct the file, or set data.decimal",
            )
        if not style:
            doubtful = "[.,]" if self._points_are_doubtful else ","
            marked = cells.str.contains(doubtful) & numbers.fits(cells, ".")
            if not marked.any():
                return "."
            if len(style := self._file_style) != 1:
                row = marked.arg_max() or 0
                raise table.error(
                    row,
                    f"in {cells[row]!r}, column {name!r}, the mark could be a decimal or a "
                    'thousands mark. Set data.decimal to "." or ","',
                )
        (decimal,) = style
        table.format["decimal"] = decimal
        return decimal


def _spread(cells: pl.Series) -> list[str | None]:
    filled = cells.drop_nulls()
    return filled.gather_every(len(filled) // _SAMPLE + 1).to_list()
