"""Labeled image files that a data set's reader has picked."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from dnc_ext.data.labels.labels import Labels
from dnc_ext.data.listing.source import Source


class Entry(NamedTuple):
    name: str  # splits and episodes follow the names' string order
    path: Path
    label: str  # several are joined by |
    group: str = ""


class ListedSource(Source):
    def __init__(
        self,
        entries: Iterable[Entry],
        classes: Sequence[str] | None = None,
        multi_label: bool = False,
    ) -> None:
        """`classes` gives the labels' order, which is otherwise string order."""
        self._entries = sorted(entries)
        self.names = [entry.name for entry in self._entries]
        cells, groups = [e.label for e in self._entries], [e.group for e in self._entries]
        self._labels = Labels.of_cells(cells, multi_label, classes or None, groups)
        self.classes = self._labels.classes

    def path(self, index: int) -> Path:
        return self._entries[index].path

    def labeling(self) -> Labels:
        return self._labels
