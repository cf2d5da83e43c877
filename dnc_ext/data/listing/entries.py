"""Labeled image files that a data set's reader has picked."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from dnc_ext.data.labels.labels import Labels
from dnc_ext.data.listing.source import Source


class Entry(NamedTuple):
    name: str  # splits and episodes follow the names' string order
    path: Path
    label: str
    group: str = ""


class ListedSource(Source):
    def __init__(self, entries: Iterable[Entry], classes: Sequence[str] | None = None) -> None:
        """`classes` gives the labels' order, which is otherwise string order."""
        self._entries = sorted(entries)
        self.names = [entry.name for entry in self._entries]
        self.classes = list(classes or sorted({entry.label for entry in self._entries}))

    def path(self, index: int) -> Path:
        return self._entries[index].path

    def labeling(self) -> Labels:
        groups = [entry.group for entry in self._entries]
        return Labels.named((entry.label for entry in self._entries), self.classes, groups=groups)
