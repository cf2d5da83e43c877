"""The cells of a CSV file, and names in them that a spreadsheet must take for text."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from dnc_ext.errors import failing_as

# Apostrophes before a formula's first sign count too, so that `from_cell` can undo `to_cell`.
FORMULA = re.compile(r"'*\s*[-=+@]")


def read_rows(path: Path) -> list[tuple[int, list[str]]]:
    """The line number and the stripped cells of each row that is not blank."""
    with (
        failing_as(f"cannot read {path} as UTF-8 CSV", OSError, UnicodeError, csv.Error),
        path.open(encoding="utf-8-sig", newline="") as file,
    ):
        reader = csv.reader(file, strict=True)
        rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    return [(line, row) for line, row in rows if any(row)]


def table_of(titles: Sequence[str], rows: Iterable[Iterable[Any]]) -> bytes:
    text = io.StringIO()
    # Quotes keep a name in one cell also where a spreadsheet splits at semicolons or tabs.
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    csv.writer(text, lineterminator="\n").writerow(map(to_cell, titles))
    writer.writerows([to_cell(c) if isinstance(c, str) else c for c in row] for row in rows)
    return text.getvalue().encode()


def to_cell(name: str) -> str:
    """Puts an apostrophe before what would be run as a formula."""
    return f"'{spelled(name)}" if FORMULA.match(name) else spelled(name)


def from_cell(cell: str) -> str:
    return cell.removeprefix("'") if FORMULA.match(cell) else cell


def spelled(name: str) -> str:
    r"""With each byte of a file's name that is not UTF-8 written out, as in caf\xe9.jpg."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")
