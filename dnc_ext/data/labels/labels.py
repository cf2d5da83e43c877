"""Which image has which classes, and any groups."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dnc_ext.data.labels.class_names import composed, merged
from dnc_ext.errors import InputError, listed

Named = str | Collection[str] | None  # an image's class, its classes, or None if it has no label


@dataclass(frozen=True)
class Labels:
    """An entry for each image of a set, in the set's order.

    Labels never change in place. Each edit returns new ones, so a reader in another thread sees
    no half-made change, and undoing is going back to the earlier ones.
    """

    classes: list[str]
    # Each image's positions in `classes`, ascending, or None if it has no label yet. With
    # `multi_label`, an empty entry is a label too: it says that the image shows none of them.
    entries: list[tuple[int, ...] | None]
    groups: list[str | None] | None = None  # each image's patient, site or video, if any has one
    multi_label: bool = False

    @classmethod
    def named(
        cls,
        each: Iterable[Named],
        classes: Sequence[str] | None = None,
        *,
        groups: Sequence[str | None] | None = None,
        multi_label: bool = False,
    ) -> "Labels":
        """From each image's classes by name. `classes` orders them, by default as strings."""
        names = [(own,) if isinstance(own, str) else own for own in each]
        if classes is None:
            classes = sorted({name for own in names for name in own or ()})
        known = [group or None for group in groups] if groups and any(groups) else None
        labels = cls(list(classes), [], known, multi_label)
        return replace(labels, entries=labels._entries_of(names))

    @classmethod
    def of_cells(
        cls,
        cells: Iterable[str],
        multi_label: bool,
        classes: Sequence[str] | None = None,
        groups: Sequence[str | None] | None = None,
    ) -> "Labels":
        """From each image's class or, if multi-label, its labels joined by |."""
        each = (cell.split("|") if cell else [] for cell in cells) if multi_label else cells
        return cls.named(each, classes, groups=groups, multi_label=multi_label)

    def __len__(self) -> int:
        return len(self.entries)

    def names(self, row: int) -> list[str]:
        """The classes of one image."""
        return [self.classes[position] for position in self.entries[row] or ()]

    @property
    def labeled(self) -> list[int]:
        """The rows that have a label."""
        return [row for row, entry in enumerate(self.entries) if entry is not None]

    @property
    def indices(self) -> Tensor:
        """(N,) int64 positions in `classes`, and -1 for an image without a label."""
        if self.multi_label:
            raise InputError("this needs one class for each image, so it takes no --multi-label")
        return torch.tensor([entry[0] if entry else -1 for entry in self.entries], dtype=torch.long)

    @property
    def matrix(self) -> Tensor:
        """(N, classes) bool: whether each image has each class."""
        pairs = [(row, k) for row, entry in enumerate(self.entries) for k in entry or ()]
        matrix = torch.zeros(len(self), len(self.classes), dtype=torch.bool)
        matrix[torch.tensor(pairs, dtype=torch.long).view(-1, 2).unbind(1)] = True
        return matrix

    @property
    def strata(self) -> Tensor:
        """(N,) from 0 without a gap: each image's class, by which to divide a set evenly. Of
        several labels it is the rarest, and images that have none are a stratum too.
        """
        counts = Counter(position for entry in self.entries for position in entry or ())
        rarest = [min(entry or (), key=counts.__getitem__, default=-1) for entry in self.entries]
        return torch.tensor(rarest, dtype=torch.long).unique(return_inverse=True)[1]

    @property
    def group_numbers(self) -> Tensor | None:
        """(N,) from 0, or None without groups. An image that has no group is one of its own."""
        if self.groups is None:
            return None
        numbers: dict[str | int, int] = {}
        keys = (group or row for row, group in enumerate(self.groups))
        return torch.tensor([numbers.setdefault(key, len(numbers)) for key in keys])

    def take(self, rows: Sequence[int]) -> "Labels":
        """Those of these images, in this order, with all the classes."""
        groups = [self.groups[row] for row in rows] if self.groups else []
        entries = [self.entries[row] for row in rows]
        return replace(self, entries=entries, groups=groups if any(groups) else None)

    def used(self) -> "Labels":
        """Without the classes that no image has."""
        present = sorted({position for entry in set(self.entries) for position in entry or ()})
        return self._renumbered([self.classes[position] for position in present], self.classes)

    def ordered(self) -> "Labels":
        """With the classes in string order."""
        return self._renumbered(sorted(self.classes), self.classes)

    def joined(self, other: "Labels") -> "Labels":
        """These images and then the `other`s. Classes that only those have come last."""
        spellings = {composed(name): name for name in self.classes}
        names = [spellings.get(composed(name), name) for name in other.classes]
        classes = self.with_classes(*names).classes
        groups = [group for each in (self, other) for group in each.groups or [None] * len(each)]
        return Labels(
            classes,
            self.entries + other._renumbered(classes, names).entries,
            groups if any(groups) else None,
            self.multi_label or other.multi_label,
        )

    def assigned(self, rows: Iterable[int], classes: Named) -> "Labels":
        """With these `classes` for each of the `rows`. A new class comes last."""
        names = (classes,) if isinstance(classes, str) else classes
        grown, entries = self.with_classes(*names or ()), self.entries.copy()
        (entry,) = grown._entries_of([names])
        for row in rows:
            entries[row] = entry
        return replace(grown, entries=entries)

    def with_classes(self, *names: str) -> "Labels":
        return replace(self, classes=list(dict.fromkeys([*self.classes, *names])))

    def renamed(self, old: str, new: str) -> "Labels":
        """If `new` is a class already, the two become one, in the place of `new`."""
        names = [new if name == old else name for name in self.classes]
        merges = new != old and new in self.classes
        return self._renumbered([n for n in self.classes if n != old] if merges else names, names)

    def spelled_as(self, known: list[str]) -> "Labels":
        """A class that differs from a `known` one as two cells of one table may, takes its name."""
        spellings = merged([*known, *known, *self.classes], "the earlier and the new labels")
        names = [name if name in known else spellings[name] for name in self.classes]
        return self._renumbered(list(dict.fromkeys(names)), names)

    def _renumbered(self, classes: list[str], names: list[str]) -> "Labels":
        """With other `classes`. `names` says what each of the present ones is called there."""
        target, distinct = replace(self, classes=classes), [*set(self.entries) - {None}]
        found = target._entries_of([[names[k] for k in entry or ()] for entry in distinct])
        return replace(
            target, entries=[*map(dict(zip(distinct, found, strict=True)).get, self.entries)]
        )

    def _entries_of(self, each: Iterable[Collection[str] | None]) -> list[tuple[int, ...] | None]:
        positions = {name: position for position, name in enumerate(self.classes)}

        def entry(names: Collection[str]) -> tuple[int, ...]:
            own = tuple(sorted({positions[name] for name in names}))
            if len(own) != 1 and not self.multi_label:
                given = listed(sorted(names)) if names else "none"
                raise InputError(f"without --multi-label an image has one class, not {given}")
            return own

        return [None if names is None else entry(names) for names in each]
