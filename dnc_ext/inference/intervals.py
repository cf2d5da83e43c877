"""Accuracy, precision and recall with 95% intervals that count units, not images."""

import math
from dataclasses import dataclass

import numpy as np

Z = 1.96
# What a cross-validated image is worth as a test. It also trains the others' classifiers, so their
# mistakes go together, and plain intervals held the truth only about 90% of the time.
CROSS_VALIDATED = 0.6


@dataclass(frozen=True)
class Rate:
    """In percent."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:.0f}% ({self.low:.0f} to {self.high:.0f})"


@dataclass(frozen=True)
class ClassRates:
    name: str
    labels: int  # that the classifier learns from
    tested: int
    precision: Rate | None  # None if no tested image was given this class
    recall: Rate | None  # None if none of its images was tested


@dataclass(frozen=True)
class LabelRates(ClassRates):
    average_precision: Rate | None  # of its ranking of the tested images; None as `recall` is


@dataclass(frozen=True)
class Answers:
    """(N,) each: the tested images' classes, those that they got, and their units."""

    truth: np.ndarray
    guesses: np.ndarray
    units: np.ndarray
    worth: float = 1  # of a unit, in draws

    def draws(self, weights: np.ndarray) -> float:
        """So many independent draws would be as uncertain as a mean with these `weights`, if the
        images of a unit were all right or all wrong. It is Kish's effective sample size.
        """
        sums = np.bincount(self.units, weights)
        return self.worth * float(sums.sum() ** 2 / (sums**2).sum())

    def rate(self, weights: np.ndarray) -> Rate:
        right = weights[self.truth == self.guesses].sum() / weights.sum()
        return wilson(float(right), self.draws(weights))


def class_rates(classes: list[str], labels: list[int], answers: Answers) -> list[ClassRates]:
    def rates(k: int) -> ClassRates:
        own, given = answers.truth == k, answers.guesses == k
        # With none of its own images tested, each that it is given would be a mistake.
        precision = answers.rate(given) if given.any() and own.any() else None
        recall = answers.rate(own) if own.any() else None
        return ClassRates(classes[k], labels[k], int(own.sum()), precision, recall)

    return [rates(k) for k in range(len(classes))]


def overall_rates(classes: int, answers: Answers) -> tuple[Rate, Rate]:
    """Accuracy, and the mean of the recalls. An untested class could have any recall."""
    tested = np.bincount(answers.truth)
    mean, known = answers.rate(1 / tested[answers.truth]), int((tested > 0).sum()) / classes
    balanced = Rate(mean.value, known * mean.low, known * mean.high + 100 * (1 - known))
    return answers.rate(np.ones(len(answers.truth))), balanced


def wilson(share: float, count: float) -> Rate:
    """Wilson's interval, which holds for few draws and near 100% too. `count` need not be whole."""
    shrink = count / (count + Z**2)
    centre = 0.5 + shrink * (share - 0.5)
    half = Z * shrink * math.sqrt(share * (1 - share) / count + (Z / (2 * count)) ** 2)
    return Rate(100 * share, 100 * max(centre - half, 0), 100 * min(centre + half, 1))
