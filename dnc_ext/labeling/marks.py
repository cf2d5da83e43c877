"""What the user has said so far of each image."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

Label = tuple[str, ...]  # an image's classes, sorted: one, or any number if multi-label


class Mark(NamedTuple):
    label: Label | None = None
    test: bool = False  # whether the label only measures
    skipped: bool = False  # whether to stop asking: for a label, or about one that looks wrong


UNMARKED = Mark()


@dataclass(frozen=True)
class Marks:
    """They never change in place, so a view is made of one moment's marks."""

    classes: tuple[str, ...] = ()  # in the order of their keys, with those that no image has yet
    by_name: Mapping[str, Mark] = field(default_factory=dict)  # the latest last
    revision: int = 0  # counts the saves and the readings of the table

    def of(self, name: str) -> Mark:
        return self.by_name.get(name, UNMARKED)

    @cached_property
    def training(self) -> dict[str, Label]:
        return self._labels(test=False)

    @cached_property
    def tests(self) -> dict[str, Label]:
        return self._labels(test=True)

    def updated(self, marks: Mapping[str, Mark]) -> "Marks":
        """A class that is new comes last."""
        classes = [*self.classes, *(name for mark in marks.values() for name in mark.label or ())]
        kept = {name: mark for name, mark in self.by_name.items() if name not in marks}
        added = {name: mark for name, mark in marks.items() if mark != UNMARKED}
        return Marks(tuple(dict.fromkeys(classes)), kept | added)

    def renamed(self, old: str, new: str) -> "Marks":
        """If `new` is a class already, the two become one, in the place of `new`."""

        def relabeled(mark: Mark) -> Mark:
            if not mark.label or old not in mark.label:
                return mark
            return mark._replace(label=tuple(sorted({*mark.label} - {old} | {new})))

        others = [name for name in self.classes if name != old]
        classes = others if new in others else [new if n == old else n for n in self.classes]
        return Marks(tuple(classes), {n: relabeled(mark) for n, mark in self.by_name.items()})

    def _labels(self, test: bool) -> dict[str, Label]:
        marks = self.by_name.items()
        return {n: mark.label for n, mark in marks if mark.label is not None and mark.test == test}


@dataclass(frozen=True)
class Change:
    """What one edit did: enough to take it back after later ones, in this tab or another."""

    classes: tuple[tuple[str, ...], tuple[str, ...]]  # before and after
    marks: dict[str, tuple[Mark, Mark]]

    @classmethod
    def between(cls, old: Marks, new: Marks) -> "Change":
        names = [name for name in {**old.by_name, **new.by_name} if old.of(name) != new.of(name)]
        return cls((old.classes, new.classes), {n: (old.of(n), new.of(n)) for n in names})

    def undone(self, now: Marks) -> Marks:
        """A mark that has changed again stays, and so does a class that has come into use."""
        marks = {name: old for name, (old, new) in self.marks.items() if now.of(name) == new}
        before, after = self.classes
        restored = now.updated(marks)
        used = {name for mark in restored.by_name.values() for name in mark.label or ()}
        classes = [n for n in now.classes if n in used or n in before or n not in after]
        for position, name in enumerate(before):
            if name not in classes and (name in used or name not in after):
                classes.insert(position, name)
        return replace(restored, classes=tuple(dict.fromkeys([*classes, *sorted(used)])))
