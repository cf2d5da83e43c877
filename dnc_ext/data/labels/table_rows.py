"""The rows of a user's label table, in CSV or .xlsx. docs/images.md has the rules."""

import csv
import io
import re
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from itertools import chain, islice, product
from pathlib import Path
from typing import Any, NamedTuple

from dnc_ext.data.labels.cells import from_cell
from dnc_ext.data.labels.class_names import ONE_CLASS, composed
from dnc_ext.data.labels.label_lists import NO_LABELS
from dnc_ext.errors import InputError, failing_as, listed, warn

# Each column's titles, in lower case and without what is not a letter. One of a later group counts
# only where there is none of an earlier one: beside "filename", "id" is a row's number.
TITLES = {
    "file": [
        "file",
        "filename filepath path image imagename imagepath imageid",
        "img imgname imgpath imgid imagefile imagefilename imageindex fname files images photo",
        "id",
    ],
    "class": [
        "class",
        "classname label category",
        "labels classes labelname target",
        "choice findinglabels",
    ],
}
PREDICTED = ["file", "class", "confidence"]
DELIMITERS = ",;\t|"
HEADER_LINES = 20  # a title or notes may come first
MAX_BYTES = 256 * 2**20
UNSEEN = "\ufeff\u200b\u200e\u200f\u202a\u202c\u2060"  # which copying from a page brings along
ONE_HOT = "_classes.csv"  # Roboflow's: after the file, a column of 0 and 1 for each class
FLAGS = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}
ZIP = b"PK\3\4"

Given = dict[str, str | None]  # the columns to look for, and the title of each if it is unusual
Lines = Iterable[tuple[int, list[str]]]  # the number and the cells of each


class Row(NamedTuple):
    table: Path
    line: int
    file: str
    label: str
    group: str = ""

    @property
    def where(self) -> str:
        return f"line {self.line} of {self.table}"


class Table(NamedTuple):
    titles: list[str]
    columns: set[str]  # which it has of file, class and group
    rows: list[Row]  # those with a class or a group
    positions: dict[str, int]  # of those columns
    flags: tuple[int, ...] = ()  # if it has a column of 0 and 1 for each class, their positions
    header_line: int = 1  # of a CSV file, from 1
    delimiter: str = ","


def read_table(table: Path, given: Given, multi_label: bool = False) -> Table:
    """It must have the file's column, and the class's, the group's or one for each class."""
    with failing_as(f"cannot read {table}", OSError), table.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    _check_size(len(content), table)
    if content.startswith(ZIP):
        return _from_workbook(content, table, given, multi_label)
    try:
        text = content.decode("utf-8-sig")
    except UnicodeError as error:
        raise InputError(f"{table} is not UTF-8 text; save it as CSV UTF-8 or .xlsx") from error
    first = list(_first_lines(text))
    if (at := _header_among([cells for *_, cells in first], given)) is not None:
        number, delimiter, cells = first[at]
        lines = _lines(text, table, delimiter, number, len(cells))
        if found := _table(table, cells, lines, given, multi_label):
            return found._replace(header_line=number, delimiter=delimiter)
    raise _no_header(table, [cells for *_, cells in first], given)


def _table(
    table: Path, header: list[str], lines: Lines, given: Given, multi_label: bool
) -> Table | None:
    """None if it gives neither classes nor groups."""
    titles, rows = _titles(header), []
    if titles[:3] == PREDICTED:
        warn(f"{table} looks like dnc predict's own guesses; as labels, they flatter every score")
    positions = _positions(
        titles, table, _without_class(given) if _is_roboflows(table, given) else given
    )
    filled: Lines = (
        (line, [*map(stripped, row), *[""] * len(header)])
        for line, row in lines
        if _titles(row) != titles  # joined tables repeat the header
    )
    flags: tuple[int, ...] = ()
    only_groups = "group" in positions and not (multi_label or _is_roboflows(table, given))
    if "class" not in positions and not given["class"] and not only_groups:
        others = [
            i for i, title in enumerate(header) if title.strip() and i not in positions.values()
        ]
        flags = _flag_columns(table, header, others, filled := list(filled))
    for line, cells in filled:
        own = {column: from_cell(cells[position]) for column, position in positions.items()}
        label, group = own.get("class", ""), own.get("group", "")
        if any(cells[i] for i in flags):
            marked = [from_cell(header[i].strip()) for i in flags if FLAGS.get(cells[i].lower())]
            if len(marked) != 1 and not (multi_label or _is_roboflows(table, given)):
                raise InputError(
                    f"line {line} of {table} marks {len(marked)} classes, but {ONE_CLASS}"
                )
            label = "|".join(marked) or NO_LABELS * multi_label
        if "\n" in label and not multi_label:
            raise InputError(f"line {line} of {table} has a line break in its class; {ONE_CLASS}")
        if label or group:
            texts = label.replace("\n", "|"), group
            rows.append(Row(table, line, own["file"], *(" ".join(t.split()) for t in texts)))
    columns = {*positions, *(["class"] if flags else [])}
    return Table(header, columns, rows, positions, flags) if len(columns) > 1 else None


def _flag_columns(
    table: Path, header: list[str], among: list[int], lines: Lines
) -> tuple[int, ...]:
    """Those whose cells are mostly 0 or 1. Another value in one of them is an error."""
    found = []
    for column in among:
        filled = [(line, cells[column]) for line, cells in lines if cells[column]]
        strays = [(line, cell) for line, cell in filled if cell.lower() not in FLAGS]
        is_numbering = len(filled) > 2 and len({cell for _, cell in filled}) == len(filled)
        if 2 * len(strays) < len(filled) and not is_numbering:
            for line, cell in strays:
                raise InputError(
                    f"line {line} of {table} must have 0 or 1 for each class, but has "
                    f"'{cell[:40]}' for {quoted([header[column]])}"
                )
            found.append(column)
    return tuple(found)


def _first_lines(text: str) -> Iterator[tuple[int, str, list[str]]]:
    """Each line that may be the header, split by each delimiter."""
    lines = enumerate(islice(io.StringIO(text, newline=""), HEADER_LINES), 1)
    for (number, line), delimiter in product(lines, DELIMITERS):
        with suppress(csv.Error):  # longer than any header
            reader = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
            yield number, delimiter, next(reader, [])


def _lines(text: str, table: Path, delimiter: str, skipped: int, width: int) -> Lines:
    reader = csv.reader(
        islice(io.StringIO(text, newline=""), skipped, None),
        delimiter=delimiter,
        skipinitialspace=True,
        strict=True,
    )
    line = skipped + 1  # where the next row starts
    try:
        for row in reader:
            if any(cell.strip().strip(UNSEEN) for cell in row[width:]):
                raise InputError(
                    f"line {line} of {table} has more cells than the header; a name with "
                    f"{delimiter!r} in it needs quotes around it, and {ONE_CLASS}"
                )
            yield line, row
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"cannot read line {line} of {table}: {error}") from error


def _from_workbook(content: bytes, table: Path, given: Given, multi_label: bool) -> Table:
    """From the one visible sheet that has the header."""
    import openpyxl  # slow to import

    found, seen = dict[str, Table](), list[list[str]]()
    # A damaged workbook raises the errors of zip, of XML, or of whatever it lacks.
    with failing_as(f"cannot read {table} as .xlsx", Exception, remedy="save it as CSV UTF-8"):
        file = io.BytesIO(content)
        _check_size(sum(part.file_size for part in zipfile.ZipFile(file).infolist()), table)
        with closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as book:
            for sheet in (sheet for sheet in book.worksheets if sheet.sheet_state == "visible"):
                sheet.reset_dimensions()  # some programs record too few rows
                lines = enumerate((list(map(_shown, row)) for row in sheet.iter_rows()), 1)
                first = list(islice(lines, HEADER_LINES))
                seen += (top := [cells for _, cells in first])
                if (at := _header_among(top, given)) is not None:
                    rest = chain(first[at + 1 :], lines)
                    if own := _table(table, top[at], rest, given, multi_label):
                        found[sheet.title] = own
    if not found:
        raise _no_header(table, seen, given)
    if len(filled := [name for name in found if found[name].rows]) > 1:
        raise InputError(f"{table} has labels in the sheets {listed(filled)}; keep one in a file")
    return found[(filled or list(found))[0]]


def _shown(cell: Any) -> str:
    """As the spreadsheet shows it: a whole number has no point, and may have zeros before it."""
    if type(cell.value) in (int, float) and cell.value % 1 == 0:
        digits = len(cell.number_format) if set(cell.number_format) == {"0"} else 0
        return str(int(cell.value)).zfill(digits)
    return "" if cell.value is None else str(cell.value)


def _check_size(size: int, table: Path) -> None:
    if size > MAX_BYTES:
        raise InputError(f"{table} is past the limit of {MAX_BYTES // 2**20} MiB")


def _is_roboflows(table: Path, given: Given) -> bool:
    return table.name == ONE_HOT and not given["class"]


def _without_class(given: Given) -> Given:
    return {name: title for name, title in given.items() if name != "class"}


def _header_among(lines: list[list[str]], given: Given) -> int | None:
    """The first line that names two of the columns; or else the file's, beside any others."""
    found = [_found(_titles(cells), given) for cells in lines]
    named = [at for at, own in enumerate(found) if "file" in own and len(lines[at]) > 1]
    return next((at for at in named if len(found[at]) > 1), named[0] if named else None)


def _no_header(table: Path, lines: list[list[str]], given: Given) -> InputError:
    titled = ([cell.strip() for cell in cells if cell.strip()] for cells in lines)
    likeliest = max(
        titled, key=lambda own: (len(own), len(_found(_titles(own), given))), default=[]
    )
    file, *others = (f"'{title or name}'" for name, title in given.items())
    return InputError(
        f"{table} needs a header row with the columns {file} and {' or '.join(others)}, but its "
        f"titles are {quoted(likeliest)}; --file-column and --class-column name others"
    )


def is_taken(title: str, header: list[str], given: Given) -> bool:
    """Whether one more column with this title would be read as the file, the class or the group."""
    return _found(_titles([*header, title]), given) != _found(_titles(header), given)


def stripped(cell: str) -> str:
    return cell.strip().strip(UNSEEN).strip()


def quoted(titles: list[str]) -> str:
    return listed([f"'{title.strip()[:40]}'" for title in titles if title.strip()] or ["none"], 30)


def _titles(row: Iterable[str]) -> list[str]:
    return [re.sub(r"[\W_]", "", composed(cell)).lower() for cell in row]


def _found(header: list[str], given: Given) -> dict[str, list[int]]:
    """Where each column could be, of those that the header has."""
    found = {}
    for name, title in given.items():
        groups = [group.split() for group in TITLES[name]] if title is None else [_titles([title])]
        matches = ([i for i, own in enumerate(header) if own in group] for group in groups)
        if positions := next(filter(None, matches), None):
            found[name] = positions
    return found


def _positions(header: list[str], table: Path, given: Given) -> dict[str, int]:
    names: dict[int, str] = {}
    for name, (first, *others) in _found(header, given).items():
        if others:
            raise InputError(
                f"columns {first + 1} and {others[0] + 1} of {table} could both be the {name}; "
                f"give the right one a title of its own, and name it with --{name}-column"
            )
        if (other := names.setdefault(first, name)) != name:
            raise InputError(f"one column of {table} cannot be both the {other} and the {name}")
    return {name: position for position, name in names.items()}
