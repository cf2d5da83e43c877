"""The test behind a check: which labeled images can judge a classifier, and what they get."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from dnc_ext.data import Labels
from dnc_ext.errors import InputError
from dnc_ext.inference import advice
from dnc_ext.inference.examples import Examples
from dnc_ext.inference.folds import are_single
from dnc_ext.inference.intervals import CROSS_VALIDATED
from dnc_ext.inference.linear_layer import CrossValidation, cross_validate, fit_layer
from dnc_ext.inference.near_copies import merged
from dnc_ext.inference.similarity import first_copies
from dnc_ext.progress import Progress

# Labels times fits. So a few dozen labels are left out one at a time, and many a fifth at a time.
FITTED_ROWS, LEAST_FOLDS = 2500, 5


@dataclass(frozen=True)
class Suspect:
    """An image whose label looks wrong to a classifier that was not fitted to it."""

    file: str
    label: str
    guess: str
    confidence: float  # in the guess


@dataclass(frozen=True)
class Duplicates:
    """Files that are copies or near copies of each other."""

    labeled: list[str]
    test: list[str]


@dataclass(frozen=True, eq=False)
class Trial:
    support: Examples  # without its repeats, and with its own classes in string order
    support_units: Tensor
    held_out: CrossValidation  # of the support
    truth: Labels  # of the tested images: the support's classes, and then any that only they have
    logits: Tensor  # (tested, the support's classes)
    units: Tensor  # (tested,) from 0
    cross_validated: bool
    notes: list[str]  # on what was left out, or held together
    duplicates: list[Duplicates]

    @property
    def worth(self) -> float:
        """Of a tested unit, in independent draws."""
        return CROSS_VALIDATED if self.cross_validated else 1


def trial_of(examples: Examples, tests: int, trained: Collection[str], progress: Progress) -> Trial:
    """The last `tests` of the `examples` are a separate test. Without any, the others are
    cross-validated. `trained` has the digests of images whose labels trained the model.
    """
    count, units, firsts = len(examples) - tests, examples.units, first_copies(examples.features)
    rows = _without_repeats(examples.labels, firsts, range(count))
    notes = advice.left_out(count - len(rows), "repeat", "of a labeled image")
    support = examples.take(rows)
    support = replace(support, labels=support.labels.used().ordered())
    fits = len(rows) * (len(support.labels.classes) if support.labels.multi_label else 1)
    folds = max(LEAST_FOLDS, FITTED_ROWS // fits)
    held_out = cross_validate(support.features, support.labels, units[rows], folds, progress)
    # An image is no fair test if another of its unit trained the model.
    seen = torch.tensor([*map(set(trained).__contains__, examples.digests)])
    fresh, judges = ~torch.isin(units, units[seen]), range(count, len(examples)) or rows
    if not (untrained := fresh[list(judges)]).any():
        raise InputError(
            "these labels all trained the adapter, or their like did; give others as --test"
        )
    why = "that trained the adapter, or whose near copy or group did"
    notes += advice.left_out(int((~untrained).sum()), "image", why)
    if tests:
        tested = _separate(examples, firsts, [row for row in judges if fresh[row]], count, notes)
        labels = examples.labels.take(range(count)).used().ordered()
        layer = fit_layer(examples.features[:count], labels, units[:count])
        logits = F.linear(examples.features[tested], layer.weight, layer.bias)
    else:
        multi_label = support.labels.multi_label
        testable = untrained & (held_out.tested.any() if multi_label else held_out.tested)
        if not testable.any():
            what = "label" if are_single(units[rows]) else "group or set of near copies"
            raise InputError(f"each class has one {what}, so none can be held out; label more")
        tested, logits = torch.tensor(rows)[testable].tolist(), held_out.logits[testable]
    others = examples.labels.take(range(count, len(examples))).used().ordered()
    truth = (
        support.labels.take([]).joined(others.take([])).joined(examples.labels.take(tested).used())
    )
    groups, own = units[tested].unique(return_inverse=True)
    notes = advice.held_together(len(tested), len(groups)) + notes
    duplicates = _duplicates(examples, firsts, count)
    return Trial(support, units[rows], held_out, truth, logits, own, not tests, notes, duplicates)


def _separate(
    examples: Examples, firsts: Tensor, rows: list[int], count: int, notes: list[str]
) -> list[int]:
    """Those of a test's `rows` that have nothing in common with the `count` labeled ones."""
    new = _without_repeats(examples.labels, firsts, [row for row in rows if firsts[row] >= count])
    notes += advice.left_out(len(rows) - len(new), "image", "labeled already")
    related = torch.isin(examples.units, examples.units[:count]).tolist()
    kept = [row for row in new if not related[row]]
    why = "with a near copy or a group among the labeled ones"
    notes += advice.left_out(len(new) - len(kept), "image", why)
    if not kept:
        raise InputError(
            "each image of the test is among the labeled ones, or has a near copy or its "
            "group there; a test needs others"
        )
    return kept


def _without_repeats(labels: Labels, firsts: Tensor, rows: Collection[int]) -> list[int]:
    """A copy would be tested by its original. One with another label stays, to be a suspect."""
    kept, originals = dict[object, int](), firsts.tolist()
    for row in rows:
        kept.setdefault((originals[row], labels.entries[row]), row)
    return list(kept.values())


def _duplicates(examples: Examples, firsts: Tensor, count: int) -> list[Duplicates]:
    """Blank frames are equal without being near copies. They are named, but join no units."""
    firsts, found = merged(examples.copies, firsts), dict[int, Duplicates]()
    for row in (firsts.bincount()[firsts] > 1).nonzero()[:, 0].tolist():
        files = found.setdefault(int(firsts[row]), Duplicates([], []))
        (files.labeled if row < count else files.test).append(examples.names[row])
    return list(found.values())
