"""Accuracy, precision and recall from a confusion matrix, with 95% intervals."""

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


def class_rates(
    classes: list[str], labels: list[int], confusion: np.ndarray, worth: float = 1
) -> list[ClassRates]:
    """`confusion` counts [labeled as, classified as]; each image is `worth` so many draws."""
    right, tested, given = (n.tolist() for n in (confusion.diagonal(), *map(confusion.sum, (1, 0))))
    return [
        ClassRates(
            name,
            labels[k],
            tested[k],
            # With none of its own images tested, each that it is given would be a mistake.
            precision=wilson(right[k] / given[k], worth * given[k])
            if given[k] and tested[k]
            else None,
            recall=wilson(right[k] / tested[k], worth * tested[k]) if tested[k] else None,
        )
        for k, name in enumerate(classes)
    ]


def overall_rates(confusion: np.ndarray, worth: float = 1) -> tuple[Rate, Rate]:
    """Accuracy, and the mean of the recalls. An untested class could have any recall."""
    tested = confusion.sum(1)
    right, counts = confusion.diagonal()[tested > 0], tested[tested > 0]
    # So many draws from one class would be as uncertain as this mean.
    draws = float(len(counts) ** 2 / (1 / counts).sum())
    mean = wilson(float((right / counts).mean()), worth * draws)
    known = len(counts) / len(tested)
    balanced = Rate(mean.value, known * mean.low, known * mean.high + 100 * (1 - known))
    return wilson(float(right.sum() / counts.sum()), worth * int(counts.sum())), balanced


def wilson(share: float, count: float) -> Rate:
    """Wilson's interval, which holds for few draws and near 100% too. `count` need not be whole."""
    shrink = count / (count + Z**2)
    centre = 0.5 + shrink * (share - 0.5)
    half = Z * shrink * math.sqrt(share * (1 - share) / count + (Z / (2 * count)) ** 2)
    return Rate(100 * share, 100 * max(centre - half, 0), 100 * min(centre + half, 1))
