"""What a check's figures mean for its user, in plain sentences."""

from collections.abc import Sequence

import numpy as np

from dnc_ext.errors import counted, listed
from dnc_ext.inference.intervals import ClassRates, LabelRates, Rate

# Rules of thumb, in percent: only the user knows what a mistake costs.
GOOD, WEAK = 80, 60
FEW_LABELS, MANY_LABELS = 4, 30  # of a class; past many, more of them help little
CONFUSED_SHARE, CONFUSED_PAIRS = 0.1, 3

BIASED = (
    "Labels that were chosen make a biased test. For a fair one, label the Fair test of dnc label "
    "or the images of dnc suggest --random, and give them to dnc check as --test."
)


def verdict(classes: list[ClassRates], balanced: Rate, maybe_chosen: bool = False) -> str:
    opening = _opening(balanced, _weak({each.name: each.recall for each in classes}))
    if maybe_chosen and balanced.value < GOOD:
        return (
            f"{opening}, if these labels are a random sample: it gets {balanced} of an average "
            "class right. Chosen labels score far too low."
        )
    return (
        f"{opening}: it gets {balanced.value:.0f}% of an average class right, and likely "
        f"{balanced.low:.0f} to {balanced.high:.0f}% on new images."
    )


def verdict_on_labels(labels: list[LabelRates], mean: Rate) -> str:
    opening = _opening(mean, _weak({each.name: each.average_precision for each in labels}))
    return (
        f"{opening}: its mean average precision is {mean.value:.0f}%, and likely "
        f"{mean.low:.0f} to {mean.high:.0f}% on new images."
    )


def verdict_on_chosen(accuracy: Rate, confidence: float) -> str:
    """The truth lies between the two, as a rule: docs/results.md has the measurement."""
    hopeless = max(confidence, accuracy.value) < GOOD
    return (
        f"{'Probably not good enough to use yet' if hopeless else 'Promising, but it needs a test'}"
        f": it gets {accuracy.value:.0f}% of these labels right, but they are harder than the "
        f"other images, as chosen ones are. By its own confidence, it gets at most about "
        f"{confidence:.0f}% of the others right."
    )


def next_steps(
    classes: list[ClassRates],
    confusion: np.ndarray,
    balanced: Rate,
    suspects: int,
    cross_validated: bool,
    upgrades: Sequence[str] = (),
) -> list[str]:
    steps = _missing_labels(classes, suspects, cross_validated)
    for first, second, count in _confused(confusion):
        pair = classes[first], classes[second]
        steps.append(
            f"{pair[0].name} and {pair[1].name} are confused in {count:,} of their "
            f"{pair[0].tested + pair[1].tested:,} images: label more of both."
        )
    weak = _weak({each.name: each.recall for each in classes})
    return steps + _last_steps(classes, balanced, bool(weak), cross_validated, upgrades)


def next_steps_for_labels(
    labels: list[LabelRates],
    mean: Rate,
    suspects: int,
    cross_validated: bool,
    upgrades: Sequence[str],
) -> list[str]:
    weak = _weak({each.name: each.average_precision for each in labels})
    steps = _missing_labels(labels, suspects, cross_validated)
    return steps + _last_steps(labels, mean, bool(weak), cross_validated, upgrades)


def _opening(rate: Rate, weak: list[str]) -> str:
    """Judges by the interval, so that a lucky handful of images is not called good."""
    if rate.high < GOOD:
        return "Not good enough to use yet"
    if rate.value < GOOD:
        return "Probably not good enough to use yet"
    if rate.low < GOOD:
        return "Promising, but too few images were tested to be sure"
    return f"Good enough to use, but not for {listed(weak, 3)}" if weak else "Good enough to use"


def _missing_labels(
    classes: Sequence[ClassRates], suspects: int, cross_validated: bool
) -> list[str]:
    steps = []
    if suspects:
        steps.append(f"Look again at the {counted(suspects, 'label')} that may be wrong.")
    for count in range(FEW_LABELS):
        if few := [each.name for each in classes if each.labels == count]:
            have = "has" if len(few) == 1 else "each have"
            untested = ", which cannot be tested" * (cross_validated and count == 1)
            steps.append(f"{listed(few)} {have} {counted(count, 'label')}{untested}: add more.")
    if not cross_validated and (absent := [each.name for each in classes if not each.tested]):
        steps.append(f"The test has no image of {listed(absent)}: add some.")
    lone = [each.name for each in classes if each.labels > 1 and not each.tested]
    if cross_validated and lone:
        steps.append(
            f"{listed(lone)} cannot be tested: label new images, of other groups or scenes."
        )
    return steps


def _last_steps(
    classes: Sequence[ClassRates],
    overall: Rate,
    has_weak: bool,
    cross_validated: bool,
    upgrades: Sequence[str],
) -> list[str]:
    if overall.value < GOOD or has_weak:
        if np.median([each.labels for each in classes]) < MANY_LABELS:
            return [*upgrades, "Label another round."]
        return [*upgrades, "Most classes have labels enough: try dnc finetune."]
    if overall.low >= GOOD:
        return ["Go on to dnc predict, or dnc export."]
    if cross_validated:
        return ["To be sure, label another round, or a test."]
    return ["To be sure, label a larger test."]


def left_out(count: int, noun: str, why: str) -> list[str]:
    return [f"Left out of the test: {counted(count, noun)} {why}."] if count else []


def held_together(images: int, units: int) -> list[str]:
    note = (
        f"Near copies and groups were held out together: the {images:,} tested images count as "
        f"{units:,} at most. Labels of other groups or scenes help more than further ones of these."
    )
    return [note] * (units < images)


def _weak(rates: dict[str, Rate | None]) -> list[str]:
    """The worst first."""
    values = {name: rate.value for name, rate in rates.items() if rate and rate.value < WEAK}
    return sorted(values, key=values.__getitem__)


def _confused(confusion: np.ndarray) -> list[tuple[int, int, int]]:
    """The pairs of classes that are most often taken for each other, and how often."""
    counts, tested = np.triu(confusion + confusion.T, 1), confusion.sum(1)
    shares = (counts > 1) * counts / (tested[:, None] + tested).clip(1)
    worst = np.argsort(-shares, axis=None, kind="stable")[:CONFUSED_PAIRS]
    pairs = zip(*np.unravel_index(worst, shares.shape), strict=True)
    return [(int(a), int(b), int(counts[a, b])) for a, b in pairs if shares[a, b] >= CONFUSED_SHARE]
