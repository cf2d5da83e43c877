"""Gives a folder's images the classes and the groups of a user's tables."""

from collections.abc import Sequence
from pathlib import Path

from dnc_ext.data.labels.class_folders import folder_classes, usable_classes
from dnc_ext.data.labels.class_names import (
    ONE_CLASS,
    WHOLE_FLOAT,
    composed,
    lists_among,
    merged,
    no_classes,
)
from dnc_ext.data.labels.finder import Finder
from dnc_ext.data.labels.label_lists import NO_LABELS, label_lists
from dnc_ext.data.labels.table_rows import Row, Table, quoted, read_table
from dnc_ext.data.listing.entries import Entry, ListedSource
from dnc_ext.data.listing.folder import FolderSource
from dnc_ext.errors import InputError, counted, listed, warn


def read_labels(
    folder: FolderSource,
    tables: Sequence[Path],
    file_column: str | None = None,
    class_column: str | None = None,
    group_column: str | None = None,
) -> ListedSource:
    """The images of `folder` to which the tables give a class.

    If the tables give only groups, the classes are those of the class folders.
    """
    given = {"file": file_column, "class": class_column}
    if group_column:
        given["group"] = group_column
    multi_label, finder = folder.multi_label, Finder(folder)
    read = {table: read_table(table, given, multi_label) for table in tables}
    names, first = listed(list(map(str, tables))), read[tables[0]]
    for column, title in given.items():
        if title and not any(column in own.columns for own in read.values()):
            raise InputError(
                f"--{column}-column '{title}' is no column of {names}; "
                f"the titles of {tables[0]} are {quoted(first.titles)}"
            )
    if with_classes := {table: own for table, own in read.items() if "class" in own.columns}:
        classes = classes_in(with_classes, finder, multi_label)
    else:
        classes = _of_folders(folder, names)
    groups = groups_in([row for own in read.values() for row in own.rows if row.group], finder)
    if group_column and (alone := [folder.names[i] for i in classes if i not in groups]):
        if len(alone) == len(classes):
            raise InputError(f"'{group_column}' in {names} gives no labeled image a group")
        warn(
            f"{names} gives no '{group_column}' to {counted(len(alone), 'image')}, so each is a "
            f"group of its own: {listed(alone)}"
        )
    if moved := [folder.names[index] for index in dict.fromkeys(finder.moved)]:
        warn(f"found {listed(moved)} by name alone, in other folders than {names} says")
    entries = (
        Entry(folder.names[index], folder.path(index), label, groups.get(index, ""))
        for index, label in classes.items()
    )
    return ListedSource(entries, multi_label=multi_label)


def classes_in(tables: dict[Path, Table], finder: Finder, multi_label: bool) -> dict[int, str]:
    """By the image's index. Several labels are joined by |, and an image may then have none."""
    names = listed(list(map(str, tables)))
    rows = [row for table in tables.values() for row in table.rows if row.label]
    if missing := no_classes(row.label for row in rows) - ({NO_LABELS} if multi_label else set()):
        count = counted(sum(row.label in missing for row in rows), "row")
        warn(f"left out {count} of {names} with {quoted(sorted(missing))}, which is no class")
        rows = [row for row in rows if row.label not in missing]
    if not rows:
        raise InputError(f"{next(iter(tables))} gives no image a class; fill in its class column")
    for table in sorted(set(tables) - {row.table for row in rows}):
        warn(f"{table} gives no image a class; was it saved after it was filled in?")
    if multi_label:
        each, found = label_lists((row.label for row in rows), names), dict[int, set[str]]()
        for row in rows:
            index = finder.index(row.file, row.table, row.where)
            found.setdefault(index, set()).update(each[row.label])
        return {index: "|".join(sorted(own)) for index, own in found.items()}
    if lists := lists_among(row.label for row in rows):
        first, *others = (row for row in rows if row.label in lists)
        also = f", here and in {len(others):,} more" if others else ""
        raise InputError(
            f"{first.where} gives '{first.file}' several classes, '{first.label}'{also}, but "
            f"{ONE_CLASS}"
        )
    classes, firsts = merged((row.label for row in rows), names), dict[int, Row]()
    for row in rows:
        first = firsts.setdefault(finder.index(row.file, row.table, row.where), row)
        if classes[first.label] != classes[row.label]:
            conflict = _conflict(row, f"the class '{row.label}'", first, first.label)
            raise InputError(f"{conflict}; {ONE_CLASS}")
    return {index: composed(classes[row.label]) for index, row in firsts.items()}


def _of_folders(folder: FolderSource, tables: str) -> dict[int, str]:
    found = folder_classes(folder.root, folder.names)
    if isinstance(classes := usable_classes(folder.root, found.classes, folder.multi_label), str):
        raise InputError(f"{tables} has no class column, and the folders give none: {classes}")
    found.warn_of_others()
    return {index: classes[name] for index, name in enumerate(folder.names) if name in classes}


def groups_in(rows: list[Row], finder: Finder) -> dict[int, str]:
    """By the image's index. Such a table may well list more images than the folder has."""
    missing, firsts = no_classes(row.group for row in rows), dict[int, Row]()
    spellings: dict[str, str] = {}

    def group(row: Row) -> str:
        whole = WHOLE_FLOAT.fullmatch(row.group)
        name = whole[1] if whole else composed(row.group)
        return spellings.setdefault(name.casefold(), name)

    for row in rows:
        index = None if row.group in missing else finder.find(row.file, row.table, row.where)
        if index is not None and group(first := firsts.setdefault(index, row)) != group(row):
            raise _conflict(row, f"the group '{row.group}'", first, first.group)
    return {index: group(row) for index, row in firsts.items()}


def _conflict(row: Row, given: str, first: Row, earlier: str) -> InputError:
    other = f"line {first.line}" if first.table == row.table else first.where
    return InputError(f"{row.where} gives '{row.file}' {given}, but {other} '{earlier}'")
