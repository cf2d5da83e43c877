"""A CSV file's text, in which a row that is not edited stays as it is, byte for byte."""

import csv
import io
import re
from collections.abc import Callable
from typing import Any

LINE_END = re.compile(r"\r\n|\r|\n")
SPLITS = re.compile(r"[,;\t\r\n]")  # where some spreadsheet would split a cell that has no quotes


class CsvText:
    """`rows` has the text of each below the header, which is line `header_line` (from 1)."""

    def __init__(self, text: str, header_line: int, delimiter: str) -> None:
        lines = io.StringIO(text, newline="").readlines()
        self._delimiter = delimiter
        self._end = found[0] if (found := LINE_END.search(text)) else "\n"
        if not lines[-1].endswith(("\r", "\n")):
            lines[-1] += self._end
        top = "".join(lines[: header_line - 1])
        self._header = lines[header_line - 1].removeprefix("\ufeff")
        self._top = top or "\ufeff" * text.startswith("\ufeff")
        self.titles, self.rows = self._parsed(self._header), list[str]()
        reader, start = self._reader(lines := lines[header_line:]), 0
        for _ in reader:  # a row with a line break in a cell has several lines
            self.rows.append("".join(lines[start : reader.line_num]))
            start = reader.line_num

    def cells(self, row: int) -> list[str]:
        cells = self._parsed(self.rows[row])
        return cells + [""] * (len(self.titles) - len(cells))

    def put(self, row: int, cells: dict[int, str]) -> None:
        """By their columns."""
        own = self.cells(row)
        if (new := [cells.get(column, cell) for column, cell in enumerate(own)]) != own:
            self.rows[row] = self._written(new)

    def append(self, cells: dict[int, str]) -> int:
        self.rows.append("")
        self.put(row := len(self.rows) - 1, cells)
        return row

    def drop(self, row: int) -> None:
        """The others keep their numbers."""
        self.rows[row] = ""

    def reshape(self, titles: list[str], change: Callable[[list[str]], list[str]]) -> None:
        """With other columns. `change` makes each row's new cells of its old ones."""
        for row in range(len(self.rows)):
            if any(cells := self.cells(row)[: len(self.titles)]):
                self.rows[row] = self._written(titles if cells == self.titles else change(cells))
        self.titles, self._header = titles, self._written(titles)

    def __str__(self) -> str:
        return "".join([self._top, self._header, *self.rows])

    def _reader(self, lines: list[str]) -> Any:
        return csv.reader(lines, delimiter=self._delimiter, skipinitialspace=True)

    def _parsed(self, row: str) -> list[str]:
        return next(self._reader([row]), [])

    def _written(self, cells: list[str]) -> str:
        text, is_risky = io.StringIO(), any(map(SPLITS.search, cells))
        quoting = csv.QUOTE_ALL if is_risky else csv.QUOTE_MINIMAL
        options: Any = {
            "delimiter": self._delimiter,
            "lineterminator": self._end,
            "quoting": quoting,
        }
        csv.writer(text, **options).writerow(cells)
        return text.getvalue()
