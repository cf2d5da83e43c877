"""The marks and their files. An edit counts only once it is on the disk."""

import json
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from filelock import FileLock, Timeout

from dnc_ext.errors import InputError, failing_as
from dnc_ext.files import remove_leftovers, write_atomically
from dnc_ext.inference.checking import MAX_CLASSES
from dnc_ext.labeling.marks import Change, Mark, Marks
from dnc_ext.labeling.naming import as_new_class
from dnc_ext.labeling.table_file import TableFile

FORMAT = 1  # of the notes


class Ledger:
    """Threads may share it. Each edit returns a number by which to undo it.

    Args:
        table, test: For the labels that train, and for those of the fair test.
        notes: A file for what a table cannot hold: the order of the classes, and the skips.
    """

    def __init__(self, table: TableFile, test: TableFile, notes: Path) -> None:
        self._table, self._test, self._notes = table, test, notes
        self.name, self.multi_label = table.path.name, table.multi_label
        self._turn, self._changes = threading.RLock(), list[Change]()
        # Whoever deletes the table wants a fresh start.
        self._noted = _read_notes(notes) if table.path.exists() and notes.exists() else None
        classes, skipped = self._noted or ([], [])
        self._marks = Marks(tuple(classes), dict.fromkeys(skipped, Mark(skipped=True)))
        self._read()

    def current(self) -> Marks:
        """With whatever another program has saved in a table meanwhile."""
        with self._turn:
            if self._table.has_changed() or self._test.has_changed():
                self._read()
            return self._marks

    def mark(self, marks: Mapping[str, Mark], added: str | None = None) -> int:
        """The classes must exist, but for the one that is `added`."""

        def edit(now: Marks) -> Marks:
            if added and added not in now.classes:
                if len(now.classes) >= MAX_CLASSES:
                    raise InputError(f"there can be at most {MAX_CLASSES:,} classes")
                if (name := self._checked(added, now.classes)) != added:
                    raise InputError(f"a table would read '{added}' as '{name}'")
                now = replace(now, classes=(*now.classes, added))
            return now.updated({name: self._placed(own, name, now) for name, own in marks.items()})

        return self._edit(edit)

    def rename(self, old: str, new: str) -> int:
        """If `new` is a class already, the two become one."""

        def edit(now: Marks) -> Marks:
            _require_class(old, now)
            others = tuple(name for name in now.classes if name != old)
            return now.renamed(old, new if new in others else self._checked(new, others))

        return self._edit(edit)

    def remove(self, name: str) -> int:
        def edit(now: Marks) -> Marks:
            if any(name in (mark.label or ()) for mark in now.by_name.values()):
                raise InputError(f"'{name}' has labels; merge it into another class")
            return replace(now, classes=tuple(own for own in now.classes if own != name))

        return self._edit(edit)

    def undo(self, change: int) -> int:
        if not 0 <= change < len(self._changes):
            raise InputError("there is no such change to undo")
        return self._edit(self._changes[change].undone)

    def _checked(self, name: str, others: tuple[str, ...]) -> str:
        return as_new_class(name, others, self.multi_label)

    def _placed(self, mark: Mark, name: str, now: Marks) -> Mark:
        """A label that is corrected stays in its table, wherever the correction is made."""
        if mark.label is None:  # a skip keeps any label, which another tab may just have given
            return now.of(name)._replace(skipped=True) if mark.skipped else Mark()
        for each in mark.label:
            _require_class(each, now)
        if len(mark.label) != 1 and not self.multi_label:
            raise InputError("without --multi-label an image has one class")
        return mark if now.of(name).label is None else mark._replace(test=now.of(name).test)

    def _edit(self, edit: Callable[[Marks], Marks]) -> int:
        with self._turn:
            new = edit(old := self.current())
            try:
                self._table.write(new.training, new.classes, self.groups, create=True)
                self._test.write(new.tests, new.classes, self.groups)
                self._write_notes(new)
            except BaseException:
                self._read()  # one of the files may have been written
                raise
            self._marks = replace(new, revision=old.revision + 1)
            self._changes.append(Change.between(old, new))
            return len(self._changes) - 1

    def _read(self) -> None:
        old, table, test = self._marks, self._table.read(), self._test.read()
        marks = {name: Mark(skipped=True) for name, mark in old.by_name.items() if mark.skipped}
        for content, is_test in (test, True), (table, False):
            for name, label in content.labels.items():
                marks[name] = Mark(label, is_test, old.of(name).skipped)
        classes = tuple(dict.fromkeys([*old.classes, *table.classes, *test.classes]))
        self._marks = Marks(classes, marks, old.revision + 1)
        self.groups = test.groups | table.groups

    def _write_notes(self, marks: Marks) -> None:
        skipped = [name for name, mark in marks.by_name.items() if mark.skipped]
        if (noted := (list(marks.classes), skipped)) != self._noted:
            content = {"format": FORMAT, "classes": marks.classes, "skipped": skipped}
            write_atomically(self._notes, f"{json.dumps(content, indent=1)}\n".encode())
            self._noted = noted


@contextmanager
def sole_writer(table: Path, *others: Path) -> Iterator[None]:
    """Two sittings would overwrite each other's labels. A killed one leaves no lock held."""
    lock = FileLock(table.resolve().with_name(f".{table.resolve().name}.lock"))
    with failing_as(f"cannot write to --out {table}", OSError):
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise InputError(f"another dnc label has {table} open; use its page") from None
    try:
        remove_leftovers(table, *others)
        yield
    finally:
        lock.release()


def _require_class(name: str, marks: Marks) -> None:
    if name not in marks.classes:
        raise InputError(f"there is no class '{name}' any more")


def _read_notes(path: Path) -> tuple[list[str], list[str]]:
    remedy = "remove it, which loses no label"
    with failing_as(f"cannot read {path}", OSError, ValueError, KeyError, TypeError, remedy=remedy):
        content = json.loads(path.read_bytes())
        if content["format"] != FORMAT:
            raise InputError(f"{path} is of a later version of dnc_ext; upgrade, or {remedy}")
        return list(map(str, content["classes"])), list(map(str, content["skipped"]))
