"""How good the classifier of `predict` is, over all its classes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dnc_ext.data import Images, ImageSet, as_image_set
from dnc_ext.data.labels.class_names import composed
from dnc_ext.errors import InputError
from dnc_ext.files import StrPath
from dnc_ext.inference import advice
from dnc_ext.inference.embedded import Embedded, embed_sets
from dnc_ext.inference.exposure import has_trained
from dnc_ext.inference.folds import are_single, deal, units_per_class
from dnc_ext.inference.intervals import (
    CROSS_VALIDATED,
    Answers,
    ClassRates,
    Rate,
    class_rates,
    overall_rates,
)
from dnc_ext.inference.near_copies import merged, near_copies, units_of
from dnc_ext.inference.prediction import (
    Classifier,
    fit_calibrated,
    held_out_logits,
    sharpness_of,
    support_classes,
)
from dnc_ext.inference.similarity import first_copies, first_copies_after
from dnc_ext.progress import Progress

# Labels times folds. So a few dozen labels are left out one at a time, and many a fifth at a time.
FITTED_ROWS, LEAST_FOLDS = 2500, 5
SUSPECT_ODDS = 10  # of the guess against the label
# Unlabeled images that tell whether labels were chosen, and the chance of saying so wrongly.
COMPARED, CHOSEN_LEVEL = 1000, 1e-3
MAX_CLASSES = 2000  # the confusion matrix grows with the square


class Sample(NamedTuple):
    features: Tensor  # (N, d) on the CPU
    classes: Sequence[str]  # each image's
    names: Sequence[str]
    trained: Sequence[bool] = ()  # whether each one's label trained the model, if any did
    units: Tensor | None = None  # (N,): equal for a group or near copies, across support and test

    @classmethod
    def of(
        cls, images: ImageSet, features: Tensor, units: Tensor, trained: Sequence[bool] = ()
    ) -> "Sample":
        classes = [composed(images.classes[k]) for k in images.labeling.indices.tolist()]
        return cls(features, classes, images.names, trained, units)

    @property
    def fresh(self) -> Tensor:
        return ~torch.tensor(self.trained or [False] * len(self.names), dtype=torch.bool)

    def rows(self, kept: Tensor) -> "Sample":
        classes, names = ([part[row] for row in kept.tolist()] for part in self[1:3])
        units = None if self.units is None else self.units[kept]
        return Sample(self.features[kept], classes, names, (~self.fresh[kept]).tolist(), units)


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


@dataclass(frozen=True)
class Check:
    """Rates are in percent, each a `value` with the `low` and `high` end of its 95% interval."""

    verdict: str
    confidence: float | None  # the mean on unlabeled images, if they show that labels were chosen
    cross_validated: bool  # or else on a separate test
    tested: int
    accuracy: Rate
    balanced_accuracy: Rate  # the mean of the classes' recalls
    classes: list[ClassRates]
    confusion: list[list[int]]  # [labeled as][classified as], in the order of `classes`
    suspects: list[Suspect]  # the most doubted first
    advice: list[str]
    groups: int  # among the tested images; near copies are one, and so is an image by itself
    duplicates: list[Duplicates]


def check(
    model: nn.Module,
    support: Images,
    test: Images | None = None,
    *,
    unlabeled: Images | None = None,
    size: int | None = None,
    precision: str = "float32",
    cache: StrPath | None = None,
    progress: Progress = True,
) -> Check:
    """Scores the classifier that `predict` fits to `support`, and says what would improve it.

    Near copies are held out together, as are the groups of `load_images(group_column=...)`.

    Args:
        model, support, size, precision, cache, progress: As for `predict`.
        test: Other labeled images, best drawn at random. Without them, `support` is
            cross-validated, which is a biased test if `suggest` chose it.
        unlabeled: The images that it was taken from. With them, the verdict knows of that bias.

    Returns:
        A `verdict`, `accuracy`, `balanced_accuracy`, each of the `classes`' precision and recall,
        the `confusion` matrix, the `suspects` among the labels, the `duplicates`, and `advice`.

    Raises:
        InputError: Labels are missing, an image cannot be read, or no image is left to test.

    Example:
        >>> found = check(model, load_images("labeled"))
        >>> found.verdict, found.balanced_accuracy.low
    """
    support_classes(support := as_image_set(support))
    tests = [] if test is None else [as_image_set(test)]
    require_few_classes(support, *tests)
    others = [] if unlabeled is None or tests else [few_of(as_image_set(unlabeled))]
    first, *rest = embed_sets(
        model,
        support,
        *tests,
        *others,
        size=size,
        precision=precision,
        cache=cache,
        progress=progress,
    )
    return checked(model, first, *rest, is_test=bool(tests), progress=progress)


def require_few_classes(*sets: ImageSet) -> None:
    """Also refuses a set without labels. It decodes nothing."""
    used = (each.classes[k] for each in sets for k in each.labeling.indices.unique().tolist())
    if (count := len(set(map(composed, used)))) > MAX_CLASSES:
        raise InputError(f"{count:,} classes are past the limit of {MAX_CLASSES:,}")


def few_of(images: ImageSet) -> ImageSet:
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))
    return images.subset(sorted(order[:COMPARED].tolist()))


def checked(
    model: nn.Module,
    support: Embedded,
    other: Embedded | None = None,
    *,
    is_test: bool,
    progress: Progress = True,
) -> Check:
    """The `other` images are a test, or else unlabeled."""
    parts = [support, other] if other and is_test else [support]
    sets, sizes = [part.images for part in parts], [len(part.images) for part in parts]
    units, duplicates = relatives(sets, torch.cat([part.features for part in parts]))
    # An image is no fair test if another of its unit trained the model.
    trained = torch.isin(units, units[torch.cat([has_trained(model, each) for each in sets])])
    samples = [
        Sample.of(part.images, part.features, own, seen.tolist())
        for part, own, seen in zip(parts, units.split(sizes), trained.split(sizes), strict=True)
    ]
    unlabeled = other.features[other.structure > 0] if other and not is_test else None
    found = check_features(*samples, unlabeled=unlabeled, progress=progress)
    return replace(found, duplicates=duplicates)


def relatives(sets: list[ImageSet], features: Tensor) -> tuple[Tensor, list[Duplicates]]:
    """The units and the duplicates of the support's images, followed by those of any test."""
    near = near_copies(sets, features)
    groups = [group for each in sets for group in each.labeling.groups or [None] * len(each)]
    # Blank frames are equal without being near copies. They are named, but join no groups.
    firsts, names = merged(near, first_copies(features)), [n for each in sets for n in each.names]
    found: dict[int, Duplicates] = {}
    for row in (firsts.bincount()[firsts] > 1).nonzero()[:, 0].tolist():
        files = found.setdefault(int(firsts[row]), Duplicates([], []))
        (files.labeled if row < len(sets[0]) else files.test).append(names[row])
    return units_of(near, groups), list(found.values())


@torch.autocast("cpu", enabled=False)
def check_features(
    support: Sample,
    test: Sample | None = None,
    *,
    unlabeled: Tensor | None = None,
    random: bool = False,
    progress: Progress = True,
) -> Check:
    """`random` is whether the support is known to be a random sample."""
    known = sorted(set(support.classes))
    classes = known + sorted(set(test.classes if test else ()).difference(known))
    distinct = _without_copies(support)
    notes = advice.left_out(
        len(support.names) - len(distinct.names), "repeat", "of a labeled image"
    )
    labels = _positions(distinct.classes, known)
    counts, units = labels.bincount(minlength=len(classes)), _units(distinct)
    logits, testable = _cross_validated(distinct, progress)
    suspects = _suspects(distinct, known, logits)
    if not (untrained := (test or distinct).fresh).any():
        raise InputError(
            "these labels all trained the adapter, or their like did; give others as --test"
        )
    notes += advice.left_out(
        int((~untrained).sum()),
        "image",
        "that trained the adapter, or whose near copy or group did",
    )
    if test is None:
        if not (testable := testable & untrained).any():
            what = "label" if are_single(units) else "group or set of near copies"
            raise InputError(f"each class has one {what}, so none can be held out; label more")
        truth, guesses, units = labels[testable], logits[testable].argmax(1), units[testable]
        notes += [advice.BIASED] * (not random)
    else:
        test = test.rows(untrained.nonzero()[:, 0])
        fresh = _without_copies(test, seen=support.features)
        notes += advice.left_out(len(test.names) - len(fresh.names), "image", "labeled already")
        if support.units is not None and fresh.names:
            related = torch.isin(_units(fresh), support.units)
            why = "with a near copy or a group among the labeled ones"
            notes += advice.left_out(int(related.sum()), "image", why)
            fresh = fresh.rows((~related).nonzero()[:, 0])
        if not fresh.names:
            raise InputError(
                "each image of the test is among the labeled ones, or has a near copy or its "
                "group there; a test needs others"
            )
        units = _units(fresh)
        truth = _positions(fresh.classes, classes)
        guesses = _fitted(support).best(fresh.features)[1]
    cells = (truth * len(classes) + guesses).bincount(minlength=len(classes) ** 2)
    confusion = cells.view(len(classes), -1).numpy()
    worth = CROSS_VALIDATED if test is None else 1
    groups, units = units.unique(return_inverse=True)
    answers = Answers(truth.numpy(), guesses.numpy(), units.numpy(), worth)
    rates = class_rates(classes, counts.tolist(), answers)
    accuracy, balanced = overall_rates(len(classes), answers)
    notes = advice.held_together(len(truth), len(groups)) + notes
    steps = advice.next_steps(rates, confusion, balanced, len(suspects), test is None)
    verdict, confidence = advice.verdict(rates, balanced, test is None and not random), None
    if unlabeled is not None and balanced.low < advice.GOOD:
        unlabeled = unlabeled[first_copies_after(support.features, unlabeled) >= 0]
        if len(unlabeled) and _lie_apart(distinct.features, unlabeled):
            confidence = 100 * _fitted(support).best(unlabeled)[0].mean().item()
            verdict = advice.verdict_on_chosen(accuracy, confidence)
    return Check(
        verdict=verdict,
        confidence=confidence,
        cross_validated=test is None,
        tested=len(truth),
        accuracy=accuracy,
        balanced_accuracy=balanced,
        classes=rates,
        confusion=confusion.tolist(),
        suspects=suspects,
        advice=steps + notes,
        groups=len(groups),
        duplicates=[],
    )


def _units(images: Sample) -> Tensor:
    return torch.arange(len(images.names)) if images.units is None else images.units


def _fitted(images: Sample) -> Classifier:
    classes = sorted(set(images.classes))
    labels = _positions(images.classes, classes)
    return Classifier(classes, *fit_calibrated(images.features, labels, False, images.units))


def _lie_apart(labeled: Tensor, others: Tensor) -> bool:
    """Whether the labeled images are further from their nearest fellow than other images are."""
    from scipy.stats import mannwhitneyu  # slow to import

    labeled = F.normalize(labeled)
    own = (labeled[:: len(labeled) // COMPARED + 1] @ labeled.T).topk(2).values[:, 1]
    theirs = (F.normalize(others) @ labeled.T).amax(1)
    return bool(mannwhitneyu(own, theirs, alternative="less").pvalue < CHOSEN_LEVEL)


def _positions(each: Sequence[str], classes: list[str]) -> Tensor:
    positions = {name: position for position, name in enumerate(classes)}
    return torch.tensor([positions[name] for name in each])


def _without_copies(images: Sample, seen: Tensor | None = None) -> Sample:
    """A copy would be tested by its original. One with another label stays, to be a suspect."""
    firsts = first_copies_after(images.features[:0] if seen is None else seen, images.features)
    kept: dict[tuple[int, str], int] = {}
    for row, (first, name) in enumerate(zip(firsts.tolist(), images.classes, strict=True)):
        if first >= 0:
            kept.setdefault((first, name), row)
    return images.rows(torch.tensor(list(kept.values()), dtype=torch.long))


def _cross_validated(images: Sample, progress: Progress) -> tuple[Tensor, Tensor]:
    """Calibrated logits (N, classes), and which images have any. Each class is dealt evenly."""
    labels, features = _positions(images.classes, sorted(set(images.classes))), images.features
    if len(features) < features.shape[1]:  # the same fit, in the few directions that they span
        features = torch.linalg.qr((features - features.mean(0)).T, mode="r").R.T
    units, count = _units(images), max(LEAST_FOLDS, FITTED_ROWS // len(labels))
    in_turn = labels.argsort(stable=True).argsort() % count
    folds = in_turn if are_single(units) else deal(labels, units, count)
    logits, tested = held_out_logits(features, labels, units, folds, progress)
    return sharpness_of(logits, labels, units) * logits, tested


def _suspects(images: Sample, classes: list[str], logits: Tensor) -> list[Suspect]:
    labels, (confidences, guesses) = _positions(images.classes, classes), logits.softmax(1).max(1)
    odds = (logits.max(1).values - logits[torch.arange(len(labels)), labels]).exp()
    # Of two that disagree, either may be right.
    odds[units_per_class(labels, _units(images))[labels] < 3] = 0
    hits = labels.bincount(guesses == labels)
    odds[hits[labels] == 0] = 0  # a class that is never found is hard, not mislabeled
    return [
        Suspect(images.names[n], images.classes[n], classes[guesses[n]], confidences[n].item())
        for n in odds.argsort(descending=True, stable=True)[: (odds > SUSPECT_ODDS).sum()].tolist()
    ]
