"""Labels from a user's CSV file. docs/images.md has its rules."""

import csv
import io
import os
import re
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

from dnc_ext.data.cells import from_cell, spelled
from dnc_ext.data.folder import FolderSource
from dnc_ext.data.listing import Entry, ListedSource
from dnc_ext.errors import DncWarning, InputError, first_line

# The titles of the two columns, in lower case and without what is not a letter.
COLUMNS = {
    "file": {"file", "filename", "filepath", "path", "image", "imagename", "imagepath", "imageid"},
    "class": {"class", "classname", "label", "category"},
}
DELIMITERS = ",;\t|"
HEADER_LINES = 20  # a title or notes may come first
NO_CLASS = {"na", "n/a", "#n/a", "nan", "null"}
MAX_BYTES = 256 * 2**20


def read_labels(folder: FolderSource, table: Path) -> ListedSource:
    """The images of `folder` to which the table gives a class."""
    finder = _Finder(folder, table)
    labels: dict[int, tuple[str, int]] = {}  # an image's class, and the line that gives it
    for line, name, label in _rows(table):
        where = f"line {line} of {table}"
        index = finder.index(name, where)
        earlier, earlier_line = labels.setdefault(index, (label, line))
        if earlier != label:
            raise InputError(
                f"{where} gives '{name}' the class '{label}', but line {earlier_line} '{earlier}'"
            )
    if not labels:
        raise InputError(f"{table} gives no image a class")
    source = ListedSource(
        Entry(folder.names[index], folder.path(index), label)
        for index, (label, _) in labels.items()
    )
    _warn_of_slips(source.classes, table)
    return source


def _rows(table: Path) -> Iterator[tuple[int, str, str]]:
    """The line, file and class of each row that has a class."""
    text = _text(table)
    delimiter, skipped, header = _header(text, table)
    positions = [_column(header, column, table) for column in COLUMNS]
    reader = csv.reader(
        islice(io.StringIO(text, newline=""), skipped, None),
        delimiter=delimiter,
        skipinitialspace=True,
        strict=True,
    )
    line = skipped + 1  # where the next row starts
    try:
        for row in reader:
            cells = [cell.strip() for cell in row] + [""] * len(header)
            name, label = (from_cell(cells[position]) for position in positions)
            if any(cells[len(header) :]):
                raise InputError(
                    f"line {line} of {table} has more cells than the header; "
                    f"put quotes around a name with {delimiter!r} in it"
                )
            if "\n" in label:
                raise InputError(f"line {line} of {table} has a line break inside its class")
            if label and _titles(row) != header:  # joined tables repeat it
                yield line, name, unicodedata.normalize("NFC", " ".join(label.split()))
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


def _header(text: str, table: Path) -> tuple[str, int, list[str]]:
    """The delimiter, the header's line, and its titles."""
    for number, line in enumerate(islice(io.StringIO(text, newline=""), HEADER_LINES), 1):
        for delimiter in DELIMITERS:
            try:
                titles = _titles(next(csv.reader([line], delimiter=delimiter), []))
            except csv.Error:  # longer than any header
                continue
            if all(known.intersection(titles) for known in COLUMNS.values()):
                return delimiter, number, titles
    raise InputError(f"{table} needs a header row with the columns 'file' and 'class'")


def _titles(row: Iterable[str]) -> list[str]:
    return [re.sub(r"[\W_]", "", cell).lower() for cell in row]


def _column(header: list[str], column: str, table: Path) -> int:
    """The one with the very title, or else the only one with another that is known."""
    known = {column} if column in header else COLUMNS[column]
    found = [position for position, title in enumerate(header) if title in known]
    if len(found) > 1:
        raise InputError(
            f"columns {found[0] + 1} and {found[1] + 1} of {table} could both be the {column}; "
            f"give the right one alone the title '{column}'"
        )
    return found[0]


class _Finder:
    """Finds an image by its path below the folder or from the table, else by its name, else by
    either without the extension.
    """

    def __init__(self, folder: FolderSource, table: Path) -> None:
        self._folder, self._table_folder = folder, os.path.abspath(table.parent)  # noqa: PTH100
        self._root = os.path.abspath(folder.root)  # noqa: PTH100
        self._ways: list[dict[str, list[int]]] = [defaultdict(list) for _ in range(4)]
        for index, name in enumerate(folder.names):
            path = _key(name)
            stem = path.removesuffix(Path(path).suffix)
            keys = path, path.rpartition("/")[2], stem, stem.rpartition("/")[2]
            for way, key in zip(self._ways, keys, strict=True):
                way[key].append(index)

    def index(self, name: str, where: str) -> int:
        if not name:
            raise InputError(f"{where} has a class, but no file")
        key = _key(name)
        found = next((way[key] for way in self._ways if key in way), None)
        if found is None:
            whole = Path(self._table_folder, key)
            found = self._ways[0].get(os.path.relpath(whole, _key(self._root)))
        if found is None:
            raise InputError(f"{where} names '{name}', which is no image in {self._folder.root}")
        if len(found) > 1:
            first, second = (self._folder.names[index] for index in found[:2])
            raise InputError(f"{where} names '{name}', which could be '{first}' or '{second}'")
        return found[0]


def _key(name: str) -> str:
    """The same for a path as Windows, macOS and `dnc predict` write it."""
    return os.path.normpath(unicodedata.normalize("NFC", spelled(name)).replace("\\", "/").strip())


def _warn_of_slips(classes: list[str], table: Path) -> None:
    seen: dict[str, str] = {}
    for name in classes:
        spelling = unicodedata.normalize("NFKC", name).casefold().rstrip(".")
        if (other := seen.setdefault(spelling, name)) != name:
            message = f"'{other}' and '{name}' in {table} count as two classes"
        elif spelling in NO_CLASS:
            message = f"'{name}' in {table} counts as a class; for none, leave the cell empty"
        else:
            continue
        warnings.warn(message, DncWarning, stacklevel=4)
