"""Which images to label next, by greedy optimal design.

A Bayesian linear model of the features stands in for the classifier. Its uncertainty depends on
which images have a label, but not on the labels. So each pick can be the image whose label would
most lower that uncertainty over the whole set.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dnc_ext.data import Images, as_labeled
from dnc_ext.errors import InputError
from dnc_ext.files import StrPath
from dnc_ext.inference.embedded import Embedded, embed_sets
from dnc_ext.inference.feature_rows import ROWS
from dnc_ext.inference.prediction import Classifier, fit_calibrated
from dnc_ext.inference.similarity import first_copies_after
from dnc_ext.progress import Progress
from dnc_ext.settings.everyday import SUGGESTIONS

# Lengths are on the scale of the set's spread. docs/results.md has the measurements.
NOISE, INTERCEPT = 0.2, 0.5  # a label's variance, and a constant feature
CROWD, CROWD_POWER = 4, 0.3  # images crowd each other by exp(−CROWD · distance²)
LEAST_DOUBT = 0.05  # a classifier may be sure of a class that it never saw
DIRECTIONS, LANDMARKS, SAMPLE, CROWD_SAMPLE = 64, 32, 16_000, 2000


@dataclass(frozen=True)
class Suggestions:
    """The most useful first."""

    names: list[str]
    positions: list[int]  # among the images

    def __len__(self) -> int:
        return len(self.names)


def suggest(
    model: nn.Module,
    images: Images,
    count: int = 20,
    support: Images | None = None,
    *,
    random: bool = False,
    size: int | None = None,
    precision: str = "float32",
    cache: StrPath | None = None,
    progress: Progress = True,
) -> Suggestions:
    """Chooses the images whose labels would teach `predict` most.

    None is blank, labeled already, or a copy of another. So there may be fewer than `count`.

    Args:
        model, images, size, precision, cache, progress: As for `predict`.
        count: How many, up to 1,000. Several small rounds do better than a large one.
        support: The images that have a label so far. Without any, the choice covers the set. With
            them, it covers the images that their classifier doubts.
        random: Draws them at random instead, as an unbiased test for `check`.

    Returns:
        Their `names` and their `positions` in `images`, the most useful first.

    Raises:
        InputError: No image is left to label, the support has no labels, or an image is unreadable.

    Example:
        >>> suggest(model, load_images("tiles"), 10, load_images("labeled")).names
    """
    SUGGESTIONS.require("count", count)
    labeled = [] if support is None else [as_labeled(support)]
    *known, pool = embed_sets(
        model, *labeled, images, size=size, precision=precision, cache=cache, progress=progress
    )
    return suggestions(pool, count, *known, random=random)


def suggestions(
    pool: Embedded, count: int, support: Embedded | None = None, *, random: bool = False
) -> Suggestions:
    known = pool.features[:0] if support is None else support.features
    firsts = first_copies_after(known, pool.features)
    free = ((firsts == torch.arange(len(firsts))) & (pool.structure > 0)).nonzero()[:, 0]
    if not len(free):
        raise InputError("no image is left to label: each is labeled already, or blank")
    if random:
        chosen = torch.randperm(len(free), generator=torch.Generator().manual_seed(0))[:count]
    else:
        labels = free[:0] if support is None else support.images.labeling.indices
        chosen = choose(pool.features[free], count, known, labels)
    positions = free[chosen].tolist()
    return Suggestions([pool.images.names[position] for position in positions], positions)


@torch.autocast("cpu", enabled=False)
def choose(features: Tensor, count: int, known: Tensor, labels: Tensor) -> Tensor:
    """Up to `count` rows of `features` (N, d), given the `known` features and their labels."""
    drawn = torch.randperm(len(features), generator=torch.Generator().manual_seed(0))[:SAMPLE]
    spread, centre = torch.var_mean(_landmarks(F.normalize(features[drawn])), 0, correction=0)
    scale = spread.sum().sqrt().clamp(min=1e-4)

    def scaled(rows: Tensor) -> Tensor:
        return F.normalize(rows).sub_(centre).div_(scale)

    others = scaled(features[drawn[:CROWD_SAMPLE]])

    def alike(rows: Tensor) -> Tensor:
        return torch.cdist(rows, others).square_().mul_(-CROWD).exp_()

    def weight(near: Tensor) -> Tensor:
        """An image among many like it counts less, which gives a rare class its turn."""
        return (1 + near.sum(1) - near.amax(1)) ** -CROWD_POWER  # the nearest may be itself

    parts = map(scaled, features[drawn].split(ROWS))
    sample = torch.cat([rows * weight(alike(rows)).sqrt()[:, None] for rows in parts])
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        *_, basis = torch.svd_lowrank(sample, min(DIRECTIONS, *sample.shape), niter=4)

    def reduced(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Along the main directions; a noise that takes in what is left; and the weight."""
        points, near = (rows := scaled(rows)) @ basis, alike(rows)
        left, close = rows.square().sum(1) - points.square().sum(1), near.square()
        # Halfway to its close neighbours, lest an image be picked for what is peculiar to it.
        own = 1 - close.amax(1, keepdim=True)
        local = (close @ (others @ basis) + own * points) / (close.sum(1, keepdim=True) + own)
        points = F.pad((points + local) / 2, (0, 1), value=INTERCEPT)
        return points, NOISE + left.clamp(min=0), weight(near)

    points, noises, weights = map(torch.cat, zip(*map(reduced, features.split(ROWS)), strict=True))
    seen, noise, _ = (each.double() for each in reduced(known))
    covariance = (torch.eye(points.shape[1]) + seen.T @ (seen / noise[:, None])).inverse()
    weights *= _doubt(features, known, labels)
    return torch.tensor(most_informative(points, noises, weights, covariance, count))


def _landmarks(units: Tensor) -> Tensor:
    """A few rows that lie far apart. The mean and spread of all would be a common class's own."""
    nearest, found = units @ F.normalize(units.mean(0), dim=0), []
    for _ in range(LANDMARKS):
        found.append(units[nearest.argmin()])
        nearest = nearest.maximum(units @ found[-1])
    return torch.stack(found)


def _doubt(features: Tensor, known: Tensor, labels: Tensor) -> Tensor:
    """Near 1 where the classifier's two best classes tie, and near 0 where it is sure."""
    present, labels = labels.unique(return_inverse=True)
    if len(present) < 2:
        return torch.ones(len(features))
    chances, _ = Classifier([], *fit_calibrated(known, labels, False)).best_two(features)
    return 1 + LEAST_DOUBT - (chances[:, 0] - chances[:, 1])


def most_informative(
    points: Tensor, noises: Tensor, weights: Tensor, covariance: Tensor, count: int
) -> list[int]:
    """With the model's covariance S, and M = Σ weight · x xᵀ, a label for x lowers the weighted
    variance by xᵀSMSx / (xᵀSx + noise). It changes S by rank one, so a pick costs one pass.
    """
    moment = (points.T @ (points * weights[:, None])).double()
    gains, variances = (
        (points @ matrix.float()).mul_(points).sum(1)
        for matrix in (covariance @ moment @ covariance, covariance)
    )
    variances += noises
    picks = []
    for _ in range(min(count, len(points))):
        picks.append(best := int((gains / variances).argmax()))
        step = covariance @ points[best].double() / variances[best].sqrt()
        along, across = torch.stack([step, covariance @ moment @ step]).float() @ points.T
        gains += along * (along * (step @ moment @ step) - 2 * across)
        gains[best] = -torch.inf
        variances -= along.square()
        covariance = covariance - step.outer(step)
    return picks
