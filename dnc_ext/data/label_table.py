"""Labels from a user's CSV files. docs/images.md has their rules."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice, product
from pathlib import Path
from typing import NamedTuple

from dnc_ext.data.cells import from_cell
from dnc_ext.data.class_names import composed, lists_among, merged
from dnc_ext.data.finder import Finder
from dnc_ext.data.folder import FolderSource
from dnc_ext.data.listing import Entry, ListedSource
from dnc_ext.errors import InputError, first_line, listed, warn

# Each column's titles, in lower case and without what is not a letter. One of a later group counts
# only where there is none of an earlier one: beside "filename", "id" is a row's number.
TITLES = {
    "file": [
        "file",
        "filename filepath path image imagename imagepath imageid",
        "img imgname imgpath imgid imagefile imagefilename imageindex fname files images photo",
        "id",
    ],
    "class": ["class", "classname label category", "labels classes labelname target"],
}
PREDICTED = ["file", "class", "confidence"]
DELIMITERS = ",;\t|"
HEADER_LINES = 20  # a title or notes may come first
MAX_BYTES = 256 * 2**20
UNSEEN = "\ufeff\u200b\u200e\u200f\u202a\u202c\u2060"  # which copying from a page brings along


class Row(NamedTuple):
    table: Path
    line: int
    file: str
    label: str
    group: str = ""

    @property
    def where(self) -> str:
        return f"line {self.line} of {self.table}"


def read_labels(
    folder: FolderSource,
    tables: Sequence[Path],
    file_column: str | None = None,
    class_column: str | None = None,
    group_column: str | None = None,
) -> ListedSource:
    """The images of `folder` to which the tables give a class."""
    given = {"file": file_column, "class": class_column}
    if group_column:
        given["group"] = group_column
    rows = [row for table in tables for row in _rows(table, given)]
    if not rows:
        raise InputError(f"{tables[0]} gives no image a class; fill in its class column")
    for table in sorted(set(tables) - {row.table for row in rows}):
        warn(f"{table} gives no image a class; was it saved after it was filled in?")
    if lists := lists_among(row.label for row in rows):
        first, *others = (row for row in rows if row.label in lists)
        also = f", here and in {len(others):,} more" if others else ""
        raise InputError(
            f"{first.where} gives '{first.file}' several classes, '{first.label}', but an image "
            f"has one class; keep one, or empty the cell{also}"
        )
    names = listed(list(map(str, tables)))
    classes, finder = merged((row.label for row in rows), names), Finder(folder)
    firsts: dict[int, Row] = {}
    for row in rows:
        first = firsts.setdefault(finder.index(row.file, row.table, row.where), row)
        if classes[first.label] != classes[row.label]:
            other = f"line {first.line}" if first.table == row.table else first.where
            raise InputError(
                f"{row.where} gives '{row.file}' the class '{row.label}', "
                f"but {other} '{first.label}'"
            )
    if moved := [folder.names[index] for index in finder.moved]:
        warn(f"found {listed(moved)} by name alone, in other folders than {names} says")
    return ListedSource(
        Entry(folder.names[index], folder.path(index), composed(classes[row.label]), row.group)
        for index, row in firsts.items()
    )


def _rows(table: Path, given: dict[str, str | None]) -> Iterator[Row]:
    """Those that have a class."""
    text = _text(table)
    delimiter, skipped, header, positions = _header(text, table, given)
    if header[:3] == PREDICTED:
        warn(f"{table} looks like dnc predict's own guesses; as labels, they flatter every score")
    reader = csv.reader(
        islice(io.StringIO(text, newline=""), skipped, None),
        delimiter=delimiter,
        skipinitialspace=True,
        strict=True,
    )
    line = skipped + 1  # where the next row starts
    try:
        for row in reader:
            cells = [cell.strip().strip(UNSEEN).strip() for cell in row] + [""] * len(header)
            name, label, *group = (from_cell(cells[position]) for position in positions)
            if any(cells[len(header) :]):
                raise InputError(
                    f"line {line} of {table} has more cells than the header; an image has one "
                    f"class, and a name with {delimiter!r} in it needs quotes around it"
                )
            if "\n" in label:
                raise InputError(
                    f"line {line} of {table} has a line break in its class; an image has one class"
                )
            if label and _titles(row) != header:  # joined tables repeat it
                yield Row(table, line, name, " ".join(label.split()), *group)
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"cannot read line {line} of {table}: {error}") from error


def _text(table: Path) -> str:
    try:
        with table.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise InputError(f"{table} is past the limit of {MAX_BYTES // 2**20} MiB")
        return content.decode("utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read {table}: {first_line(error)}") from error
    except UnicodeError as error:
        raise InputError(f"{table} is not UTF-8 text; save it as CSV UTF-8") from error


def _header(
    text: str, table: Path, given: dict[str, str | None]
) -> tuple[str, int, list[str], list[int]]:
    """The delimiter, the header's line, its titles, and where the file and the class are."""
    lines = enumerate(islice(io.StringIO(text, newline=""), HEADER_LINES), 1)
    likeliest, best = list[str](), (0, 0)
    for (number, line), delimiter in product(lines, DELIMITERS):
        with suppress(csv.Error):  # longer than any header
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            found = {name: _columns(_titles(cells), name, title) for name, title in given.items()}
            if all(found.values()):
                return delimiter, number, _titles(cells), _positions(found, table)
            titled = [cell.strip() for cell in cells if cell.strip()]
            if (score := (len(titled), sum(map(bool, found.values())))) > best:
                likeliest, best = titled, score
    wanted = " and ".join(f"'{title or name}'" for name, title in given.items())
    titles = listed([f"'{title[:40]}'" for title in likeliest] or ["none"], 30)
    raise InputError(
        f"{table} needs a header row with the columns {wanted}, but its titles are {titles}; "
        "--file-column and --class-column name others"
    )


def _titles(row: Iterable[str]) -> list[str]:
    return [re.sub(r"[\W_]", "", composed(cell)).lower() for cell in row]


def _columns(header: list[str], name: str, title: str | None) -> list[int]:
    groups = [group.split() for group in TITLES[name]] if title is None else [_titles([title])]
    found = ([i for i, own in enumerate(header) if own in group] for group in groups)
    return next(filter(None, found), [])


def _positions(found: dict[str, list[int]], table: Path) -> list[int]:
    for name, (first, *others) in found.items():
        if others:
            raise InputError(
                f"columns {first + 1} and {others[0] + 1} of {table} could both be the {name}; "
                f"give the right one a title of its own, and name it with --{name}-column"
            )
    if found["file"] == found["class"]:
        raise InputError(f"one column of {table} cannot be both the file and the class")
    return [positions[0] for positions in found.values()]
