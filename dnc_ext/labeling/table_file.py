"""A label table that is edited in place, and keeps its layout and whatever else it holds."""

import os
import stat
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from dnc_ext.data.labels.cells import from_cell, table_of, to_cell
from dnc_ext.data.labels.class_names import composed, no_classes
from dnc_ext.data.labels.finder import Finder
from dnc_ext.data.labels.label_lists import NO_LABELS, label_lists
from dnc_ext.data.labels.table import classes_in, groups_in
from dnc_ext.data.labels.table_rows import Given, Table, is_taken, read_table, stripped
from dnc_ext.data.listing.folder import FolderSource
from dnc_ext.errors import InputError, failing_as
from dnc_ext.files import writing_atomically
from dnc_ext.labeling.csv_text import CsvText
from dnc_ext.labeling.marks import Label

Stamp = tuple[int, int, int] | None  # of a file; None if there is none


class Content(NamedTuple):
    classes: list[str]
    labels: dict[str, Label]  # by the image's name
    groups: dict[str, str]


class TableFile:
    """It reads what every command reads. `given` has the columns and any unusual titles."""

    def __init__(self, path: Path, folder: FolderSource, given: Given) -> None:
        self.path, self.multi_label = path, folder.multi_label
        self._names, self._finder, self._given = folder.names, Finder(folder), given

    def has_changed(self) -> bool:
        """Since it was last read or written."""
        return self._is_behind or self._stamp != self._stamp_now()

    def read(self) -> Content:
        self._is_behind, self._stamp = True, self._stamp_now()
        if self._stamp and self._stamp[1]:
            table = read_table(self.path, self._given, self.multi_label)
            with failing_as(f"cannot read {self.path} as UTF-8 CSV", OSError, UnicodeError):
                text = self.path.read_bytes().decode()
        else:
            titles = [title or column for column, title in self._given.items()]
            table = Table(titles, set(self._given), [], {c: n for n, c in enumerate(self._given)})
            text = table_of(titles, []).decode()
        self._text = CsvText(text, table.header_line, table.delimiter)
        self._columns, self._added = dict(table.positions), set[int]()
        flags = {_as_class(table.titles[column]): column for column in table.flags}
        self._flags = {name: at for name, at in flags.items() if not no_classes([name])}
        self._labels = self._labels_of(table)
        self._rows = self._rows_by_image()
        self._long = self._classes_if_long(table)
        groups = groups_in([row for row in table.rows if row.group], self._finder)
        used = sorted({name for label in self._labels.values() for name in label})
        self._is_behind = False
        return Content(
            list(dict.fromkeys([*self._flags, *used])),
            dict(self._labels),
            {self._names[index]: group for index, group in groups.items()},
        )

    def write(
        self,
        labels: Mapping[str, Label],
        classes: Sequence[str],
        groups: Mapping[str, str],
        create: bool = False,
    ) -> None:
        """Makes these its labels. Without any there need be no file, unless to `create` it."""
        old = self._labels
        changed = [name for name in {**old, **labels} if old.get(name) != labels.get(name)]
        gone = [name for name in self._flags if name not in classes]
        if not (changed or gone or (create and not self._stamp)):
            return
        self._is_behind = True  # if this fails, the file must be read again
        used = {name for image in changed for name in labels.get(image, ())}
        self._fit_columns(gone, [name for name in classes if name in used])
        for name in changed:
            self._put(name, labels.get(name), groups.get(name, ""))
        target = self.path.resolve()  # a link stays one
        with writing_atomically(target) as file:
            file.write(str(self._text).encode())
            with suppress(FileNotFoundError):  # a private table stays private
                os.fchmod(file.fileno(), stat.S_IMODE(target.stat().st_mode))
        self._labels, self._stamp, self._is_behind = dict(labels), self._stamp_now(), False

    # Reading

    def _stamp_now(self) -> Stamp:
        with failing_as(f"cannot read {self.path}", OSError), suppress(FileNotFoundError):
            status = self.path.stat()
            return status.st_ino, status.st_size, status.st_mtime_ns
        return None

    def _labels_of(self, table: Table) -> dict[str, Label]:
        cells = {row.label for row in table.rows if row.label}
        if not (cells - no_classes(cells) or (self.multi_label and NO_LABELS in cells)):
            return {}
        found = classes_in({self.path: table}, self._finder, self.multi_label)
        if not self.multi_label:
            return {self._names[index]: (cell,) for index, cell in found.items()}
        return {self._names[i]: tuple(filter(None, cell.split("|"))) for i, cell in found.items()}

    def _rows_by_image(self) -> dict[str, list[int]]:
        rows = defaultdict(list)
        for row in range(len(self._text.rows)):
            if cell := self._cell(row, "file"):
                with suppress(InputError):  # it could be two images, and gives neither a class
                    if (index := self._finder.find(cell, self.path, "")) is not None:
                        rows[self._names[index]].append(row)
        return rows

    def _classes_if_long(self, table: Table) -> dict[str, str] | None:
        """Each cell's class, if the table has a row for each of an image's labels."""
        if self._flags or all(len(label) < 2 for label in self._labels.values()):
            return None
        lists = label_lists((row.label for row in table.rows if row.label), str(self.path))
        if any(len(own) > 1 for own in lists.values()):
            return None
        return {cell: min(own) for cell, own in lists.items() if own}

    def _cell(self, row: int, column: str) -> str:
        return from_cell(stripped(self._text.cells(row)[self._columns[column]]))

    # Writing

    def _fit_columns(self, gone: list[str], used: list[str]) -> None:
        """There is a column for the classes, or else one of 0 and 1 for each."""
        text, flags = self._text, self._flags
        if not flags:
            if "class" not in self._columns:
                self._columns["class"] = len(text.titles)
                text.reshape([*text.titles, self._given["class"] or "class"], lambda c: [*c, ""])
            return
        new = [name for name in used if name not in flags]
        if taken := next((name for name in new if is_taken(name, text.titles, self._given)), None):
            raise InputError(
                f"{self.path} has a column for each class, and one titled '{taken}' would be read "
                "as something else; give the class another name"
            )
        if len(gone) == len(new) == 1:  # a class is renamed
            flags[new[0]] = column = flags.pop(gone[0])
            text.reshape([*text.titles[:column], to_cell(new[0]), *text.titles[column + 1 :]], list)
        elif gone or new:
            known, dropped = list(flags.values()), {flags.pop(name) for name in gone}
            kept = [column for column in range(len(text.titles)) if column not in dropped]

            def reshaped(cells: list[str]) -> list[str]:
                flag = "0" if any(cells[column].strip() for column in known) else ""
                return [*(cells[column] for column in kept), *[flag] * len(new)]

            text.reshape([*(text.titles[column] for column in kept), *map(to_cell, new)], reshaped)
            self._columns = {name: kept.index(at) for name, at in self._columns.items()}
            self._flags = {name: kept.index(at) for name, at in flags.items()}
            self._flags |= {name: at for at, name in enumerate(new, len(kept))}

    def _put(self, name: str, label: Label | None, group: str) -> None:
        rows = self._rows[name]
        if self._flags:
            flags = {at: f"{own in (label or ()):d}" for own, at in self._flags.items()}
            contents = [dict.fromkeys(flags, "") if label is None else flags] * max(len(rows), 1)
        else:
            contents = [{self._columns["class"]: to_cell(own)} for own in self._texts(rows, label)]
        while len(rows) < len(contents):
            rows.append(self._new_row(name, group))
        for row, cells in zip(rows.copy(), contents, strict=True):
            self._text.put(row, cells)
            is_bare = self._long and sum(map(bool, self._text.cells(row))) == 1
            if not any(cells.values()) and (row in self._added or is_bare):
                self._text.drop(row)
                rows.remove(row)

    def _texts(self, rows: list[int], label: Label | None) -> list[str]:
        """The class cell of each of an image's `rows`, and of any that must be added."""
        if not self._long:
            return ["" if label is None else "|".join(label) or NO_LABELS] * max(len(rows), 1)
        # A row keeps its class if it can, since its other cells may be about that class.
        old = [self._long.get(cell, cell) for cell in (self._cell(row, "class") for row in rows)]
        wanted = [] if label is None else list(label) or [NO_LABELS]
        lost, new = {*old} - {*wanted, ""}, [name for name in wanted if name not in old]
        if len(lost) == len(new) == 1:
            return [new[0] if name in lost else name for name in old]
        return [name if name in wanted else new.pop(0) if new else "" for name in old] + new

    def _new_row(self, name: str, group: str) -> int:
        cells = {"file": to_cell(name), "group": to_cell(group)}
        # This refuses a name that a table cannot tell from another's.
        self._finder.index(from_cell(stripped(cells["file"])), self.path, f"a row of {self.path}")
        row = self._text.append({at: cells.get(column, "") for column, at in self._columns.items()})
        self._added.add(row)
        return row


def _as_class(title: str) -> str:
    return composed(" ".join(from_cell(title.strip()).split()))
