"""How good the classifier of `predict` is, over all its classes."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dnc_ext.data import Images, ImageSet, as_image_set
from dnc_ext.data.labels.class_names import composed
from dnc_ext.errors import InputError
from dnc_ext.files import StrPath
from dnc_ext.inference import advice, multi_label_check
from dnc_ext.inference.classifier import Classifier, support_classes
from dnc_ext.inference.embedded import Embedded, embed_sets
from dnc_ext.inference.encoder import Encoder
from dnc_ext.inference.examples import Examples
from dnc_ext.inference.exposure import trained_digests
from dnc_ext.inference.folds import units_per_class
from dnc_ext.inference.intervals import Answers, ClassRates, Rate, class_rates, overall_rates
from dnc_ext.inference.multi_label_check import MultiLabelCheck
from dnc_ext.inference.similarity import first_copies_after
from dnc_ext.inference.tested_labels import Duplicates, Suspect, Trial, trial_of
from dnc_ext.inference.upgrades import upgrades_for
from dnc_ext.models import input_spec_of
from dnc_ext.progress import Progress

SUSPECT_ODDS = 10  # of the guess against the label
# Unlabeled images that tell whether labels were chosen, and the chance of saying so wrongly.
COMPARED, CHOSEN_LEVEL = 1000, 1e-3
MAX_CLASSES = 2000  # the confusion matrix grows with the square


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
) -> Check | MultiLabelCheck:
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
        If multi-label, there is a `mean_average_precision` and each label's own, in place of the
        accuracies and the matrix.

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
    encoder = Encoder(model, input_spec_of(model, size), precision, cache=cache)
    first, *rest = embed_sets(encoder, support, *tests, *others, progress=progress)
    return checked(encoder, first, *rest, is_test=bool(tests), progress=progress)


def require_few_classes(*sets: ImageSet) -> None:
    """Also refuses a set without labels. It decodes nothing."""
    used = (name for each in sets for name in each.labeling.used().classes)
    if (count := len(set(map(composed, used)))) > MAX_CLASSES:
        raise InputError(f"{count:,} classes are past the limit of {MAX_CLASSES:,}")


def few_of(images: ImageSet) -> ImageSet:
    return images.subset(few_rows(len(images)))


def few_rows(count: int) -> list[int]:
    order = torch.randperm(count, generator=torch.Generator().manual_seed(0))
    return sorted(order[:COMPARED].tolist())


def checked(
    encoder: Encoder,
    support: Embedded,
    other: Embedded | None = None,
    *,
    is_test: bool,
    progress: Progress = True,
) -> Check | MultiLabelCheck:
    """The `other` images are a test, or else unlabeled."""
    examples = Examples.of(support, *[other] if other and is_test else [])
    return _checked(encoder, examples, support.images.tile, other, is_test, progress)


def check_classifier(
    classifier: Classifier, other: Embedded | None, *, is_test: bool, progress: Progress = True
) -> Check | MultiLabelCheck:
    """`checked`, by the labeled features that a classifier keeps."""
    examples, tile = classifier.examples, classifier.reference.tile
    if other and is_test:
        test = Examples.of(other)
        test = replace(test, labels=test.labels.spelled_as(classifier.classes))
        examples = examples.joined(test)
    return _checked(classifier.encoder, examples, tile, other, is_test, progress)


def _checked(
    encoder: Encoder,
    examples: Examples,
    tile: tuple[int, int],
    other: Embedded | None,
    is_test: bool,
    progress: Progress,
) -> Check | MultiLabelCheck:
    return check_features(
        examples,
        tests=len(other.images) if other and is_test else 0,
        trained=trained_digests(encoder.model),
        unlabeled=other.features[other.structure > 0] if other and not is_test else None,
        upgrades=upgrades_for(encoder, tile),
        progress=progress,
    )


@torch.autocast("cpu", enabled=False)
def check_features(
    examples: Examples,
    *,
    tests: int = 0,
    trained: Collection[str] = (),
    unlabeled: Tensor | None = None,
    random: bool = False,
    upgrades: Sequence[str] = (),
    progress: Progress = False,
) -> Check | MultiLabelCheck:
    """`check` without images or a model.

    Args:
        tests, trained: As for `trial_of`.
        unlabeled: The features of the images that the labeled ones were taken from.
        random: Whether the labeled ones are known to be a random sample.
        upgrades: What would give better features, for the advice on a poor classifier.
    """
    trial = trial_of(examples, tests, trained, progress)
    if examples.labels.multi_label:
        return multi_label_check.judged(trial, random, upgrades)
    classes, truth, guesses = trial.truth.classes, trial.truth.indices, trial.logits.argmax(1)
    cells = (truth * len(classes) + guesses).bincount(minlength=len(classes) ** 2)
    confusion = cells.view(len(classes), -1).numpy()
    answers = Answers(truth.numpy(), guesses.numpy(), trial.units.numpy(), trial.worth)
    counts = trial.support.labels.indices.bincount(minlength=len(classes))
    rates, suspects = class_rates(classes, counts.tolist(), answers), _suspects(trial)
    accuracy, balanced = overall_rates(len(classes), answers)
    steps = advice.next_steps(rates, confusion, balanced, len(suspects), not tests, upgrades)
    maybe_chosen = not tests and not random
    verdict, confidence = advice.verdict(rates, balanced, maybe_chosen), None
    if unlabeled is not None and balanced.low < advice.GOOD:
        unlabeled = unlabeled[first_copies_after(examples.features, unlabeled) >= 0]
        if len(unlabeled) and _lie_apart(trial.support.features, unlabeled):
            confidence = 100 * trial.held_out.layer.best(unlabeled)[0].mean().item()
            verdict = advice.verdict_on_chosen(accuracy, confidence)
    return Check(
        verdict=verdict,
        confidence=confidence,
        cross_validated=not tests,
        tested=len(truth),
        accuracy=accuracy,
        balanced_accuracy=balanced,
        classes=rates,
        confusion=confusion.tolist(),
        suspects=suspects,
        advice=steps + trial.notes + [advice.BIASED] * maybe_chosen,
        groups=int(trial.units.max()) + 1,
        duplicates=trial.duplicates,
    )


def _lie_apart(labeled: Tensor, others: Tensor) -> bool:
    """Whether the labeled images are further from their nearest fellow than other images are."""
    labeled = F.normalize(labeled)
    own = (labeled[:: len(labeled) // COMPARED + 1] @ labeled.T).topk(2).values[:, 1]
    return chance_of_lower(own, (F.normalize(others) @ labeled.T).amax(1)) < CHOSEN_LEVEL


def chance_of_lower(first: Tensor, second: Tensor) -> float:
    """The p-value of Mann and Whitney's test that the `first` values tend to be the lower ones, by
    its normal approximation. SciPy's statistics take a second to import.
    """
    wins, pairs = int((first[:, None] > second).sum()), len(first) * len(second)
    deviation = math.sqrt(pairs * (len(first) + len(second) + 1) / 12)
    return NormalDist(pairs / 2, deviation).cdf(wins + 0.5)


def _suspects(trial: Trial) -> list[Suspect]:
    names, classes = trial.support.names, trial.support.labels.classes
    labels, logits = trial.support.labels.indices, trial.held_out.logits
    confidences, guesses = logits.softmax(1).max(1)
    odds = (logits.max(1).values - logits[torch.arange(len(labels)), labels]).exp()
    # Of two that disagree, either may be right.
    odds[units_per_class(labels, trial.support_units)[labels] < 3] = 0
    hits = labels.bincount(guesses == labels)
    odds[hits[labels] == 0] = 0  # a class that is never found is hard, not mislabeled
    return [
        Suspect(names[n], classes[labels[n]], classes[guesses[n]], confidences[n].item())
        for n in odds.argsort(descending=True, stable=True)[: (odds > SUSPECT_ODDS).sum()].tolist()
    ]
