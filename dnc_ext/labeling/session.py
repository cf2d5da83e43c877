"""One sitting: a pile's features, the labels so far, and what follows from the two."""

import threading
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from dnc_ext.data import Labels
from dnc_ext.errors import InputError
from dnc_ext.inference import exposure
from dnc_ext.inference.checking import Check, check_features, few_rows
from dnc_ext.inference.embedded import Embedded
from dnc_ext.inference.examples import Examples
from dnc_ext.inference.linear_layer import LinearLayer, fit_layer
from dnc_ext.inference.multi_label_check import MultiLabelCheck
from dnc_ext.inference.similarity import first_copies
from dnc_ext.inference.suggestion import Chooser
from dnc_ext.inference.tested_labels import Suspect
from dnc_ext.labeling.copies import Copies, Search
from dnc_ext.labeling.ledger import Ledger
from dnc_ext.labeling.marks import Label, Marks

Result = TypeVar("Result")


class Latest(Generic[Result]):
    """Keeps the result for the last key. A thread that wants it meanwhile waits for it."""

    def __init__(self) -> None:
        self._turn, self._kept = threading.Lock(), list[tuple[object, Result]]()

    def get(self, key: object, make: Callable[[], Result]) -> Result:
        with self._turn:
            if not self._kept or self._kept[0][0] != key:
                self._kept = [(key, make())]
            return self._kept[0][1]


class Session:
    """Threads may share it. The page names an image by its row in the `pile`.

    Args:
        trained: The digests of any images whose labels trained the model.
    """

    def __init__(self, pile: Embedded, ledger: Ledger, trained: Collection[str] = ()) -> None:
        self.pile, self.ledger, self._trained = pile, ledger, trained
        self.names = pile.images.names
        self.rows = {name: row for row, name in enumerate(self.names)}
        self.firsts = first_copies(pile.features)
        self._is_distinct = (self.firsts == torch.arange(len(self.names))) & (pile.structure > 0)
        self.chooser = Chooser(pile.features)
        few = few_rows(len(self.names))
        self._unlabeled = pile.features[few][pile.structure[few] > 0]
        self._copies = Copies(pile)
        self._layer, self._doubt = Latest[LinearLayer | None](), Latest[Tensor | None]()
        self._check = Latest[Check | MultiLabelCheck | str]()
        self._search, self._is_searching = Latest[Search](), False

    def rows_of(self, names: Collection[str]) -> list[int]:
        """Without the table's images that could not be read."""
        return [self.rows[name] for name in names if name in self.rows]

    def free(self, taken: list[int]) -> Tensor:
        """(N,) bool: the images that are not blank, nor `taken`, nor a copy of another."""
        free = self._is_distinct.clone()
        free[self.firsts[taken]] = False
        return free

    def layer(self, marks: Marks) -> LinearLayer | None:
        """The classifier, once the labels are of two kinds."""

        def fitted() -> LinearLayer | None:
            rows, labels = self._labeled(marks.training)
            is_varied = len(set(labels.entries)) > 1
            return fit_layer(self.pile.features[rows], labels) if is_varied else None

        return self._layer.get(marks.training, fitted)

    def doubt(self, marks: Marks) -> Tensor | None:
        layer = self.layer(marks)
        return self._doubt.get(layer, lambda: layer.doubt(self.pile.features) if layer else None)

    def check(self, marks: Marks) -> Check | MultiLabelCheck | str:
        """What `dnc check` says of the tables, or why it can say nothing yet."""
        key = marks.training, marks.tests, self.ledger.groups
        return self._check.get(key, lambda: self._checked(marks))

    def suspects(self, marks: Marks) -> list[Suspect]:
        """Without the labels that the user has looked at again."""
        found = self.check(marks)
        suspects = [] if isinstance(found, str) else found.suspects
        return [each for each in suspects if not marks.of(each.file).skipped]

    def search(self) -> Search:
        """For near copies. The first call starts it."""
        self._is_searching = True
        return self._search.get(None, lambda: Search(self.pile))

    def close(self) -> None:
        if self._is_searching:
            self.search().stop()

    def summary(self, marks: Marks) -> dict[str, Any]:
        labels, tests = (
            Counter(name for label in part.values() for name in label)
            for part in (marks.training, marks.tests)
        )
        return {
            "revision": marks.revision,
            "table": self.ledger.name,
            "multi_label": self.ledger.multi_label,
            "classes": [{"name": n, "labels": labels[n], "tests": tests[n]} for n in marks.classes],
            "labeled": len(marks.training),
            "tests": len(marks.tests),
            "skipped": sum(mark.label is None for mark in marks.by_name.values()),
        }

    def estimate(self, marks: Marks) -> dict[str, Any]:
        if isinstance(found := self.check(marks), str):
            return {"revision": marks.revision, "verdict": found}
        # The figure is the one that the verdict speaks of.
        if isinstance(found, MultiLabelCheck):
            measure, rate = "Mean average precision", found.mean_average_precision
        elif found.confidence is None:
            measure, rate = "Of an average class", found.balanced_accuracy
        else:
            measure, rate = "Right", found.accuracy
        return {
            "revision": marks.revision,
            "verdict": found.verdict,
            "measure": measure,
            "rate": vars(rate),
            "rounded": {end: round(own) for end, own in vars(rate).items()},  # as in the verdict
            "is_test": not found.cross_validated,
            "tested": found.tested,
            "wrong": len({each.file for each in self.suspects(marks)}),
        }

    def _labeled(self, *parts: Mapping[str, Label]) -> tuple[list[int], Labels]:
        """One part after the other, each in the pile's order, as a command reads their tables."""
        found = [(row, part) for part in parts for row in sorted(self.rows_of(part))]
        labels = Labels.named(
            [part[self.names[row]] for row, part in found],
            groups=[self.ledger.groups.get(self.names[row]) for row, _ in found],
            multi_label=self.ledger.multi_label,
        )
        return [row for row, _ in found], labels

    def _checked(self, marks: Marks) -> Check | MultiLabelCheck | str:
        rows, labels = self._labeled(marks.training, marks.tests)
        tests = len(self.rows_of(marks.tests))
        if len(set(labels.entries[: len(rows) - tests])) < 2:
            return "The guesses begin once two images have different labels."
        images, features, structure = self.pile
        names, copies = [self.names[row] for row in rows], self._copies.among(rows, labels.strata)
        digests = exposure.digests(images.subset(rows)) if self._trained else [""] * len(rows)
        examples = Examples(features[rows], labels, names, copies, structure[rows], digests)
        unlabeled = None if tests else self._unlabeled
        try:
            return check_features(examples, tests=tests, trained=self._trained, unlabeled=unlabeled)
        except InputError as error:
            return f"No estimate yet: {error}."
