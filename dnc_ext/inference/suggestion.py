"""Which images to label next, by greedy optimal design.

A Bayesian linear model of the features stands in for the classifier. Its uncertainty depends on
which images have a label, but not on the labels. So each pick can be the image whose label would
most lower that uncertainty over the whole set.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dnc_ext.data import Images, Labels, as_labeled
from dnc_ext.errors import InputError
from dnc_ext.files import StrPath
from dnc_ext.inference.embedded import Embedded, embed_sets
from dnc_ext.inference.encoder import Encoder
from dnc_ext.inference.feature_rows import ROWS
from dnc_ext.inference.linear_layer import fit_layer
from dnc_ext.inference.similarity import first_copies_after
from dnc_ext.models import input_spec_of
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
    encoder = Encoder(model, input_spec_of(model, size), precision, cache=cache)
    *known, pool = embed_sets(encoder, *labeled, images, progress=progress)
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
        labels = Labels([], []) if support is None else support.images.labeling
        chosen = choose(pool.features[free], count, known, labels)
    positions = free[chosen].tolist()
    return Suggestions([pool.images.names[position] for position in positions], positions)


def choose(features: Tensor, count: int, known: Tensor, labels: Labels) -> Tensor:
    """Up to `count` rows of `features` (N, d), given the `known` features and their labels."""
    is_fitted = len(set(labels.entries)) > 1
    doubt = fit_layer(known, labels).doubt(features) if is_fitted else None
    chooser = Chooser(features)
    return torch.tensor(chooser.choose(count, chooser.reduced(known), doubt))


class Reduced(NamedTuple):
    """N images as the linear model sees them."""

    points: Tensor  # (N, DIRECTIONS + 1) along the set's main directions, and a constant
    noises: Tensor  # (N,) of a label, which take in what those directions leave out
    weights: Tensor  # (N,) less for an image among many like it

    def take(self, rows: Tensor | list[int]) -> "Reduced":
        return Reduced(*(part[rows] for part in self))


class Chooser:
    """Does once, for a set's `features` (N, d), all the work that no label changes."""

    @torch.autocast("cpu", enabled=False)
    def __init__(self, features: Tensor) -> None:
        drawn = torch.randperm(len(features), generator=torch.Generator().manual_seed(0))[:SAMPLE]
        landmarks = _landmarks(F.normalize(features[drawn]))
        spread, self._centre = torch.var_mean(landmarks, 0, correction=0)
        self._scale = spread.sum().sqrt().clamp(min=1e-4)
        self._others = self._scaled(features[drawn[:CROWD_SAMPLE]])
        parts = map(self._scaled, features[drawn].split(ROWS))
        sample = torch.cat([rows * _weight(self._alike(rows)).sqrt()[:, None] for rows in parts])
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            *_, self._basis = torch.svd_lowrank(sample, min(DIRECTIONS, *sample.shape), niter=4)
        self.images = self.reduced(features)

    @torch.autocast("cpu", enabled=False)
    def choose(
        self, count: int, known: Reduced, doubt: Tensor | None = None, among: Tensor | None = None
    ) -> list[int]:
        """Up to `count` rows of the set, the most useful first.

        Args:
            known: The labeled images: `images.take(rows)` of the set's own, or `reduced` others.
            doubt: (N,) the `LinearLayer.doubt` of their classifier, if they have one.
            among: The rows that may be chosen; by default all.
        """
        among = torch.arange(len(self.images.points)) if among is None else among
        points, noises, weights = self.images.take(among)
        seen, noise = known.points.double(), known.noises.double()
        covariance = (torch.eye(points.shape[1]) + seen.T @ (seen / noise[:, None])).inverse()
        weights = weights if doubt is None else weights * (LEAST_DOUBT + doubt[among])
        return among[most_informative(points, noises, weights, covariance, count)].tolist()

    @torch.autocast("cpu", enabled=False)
    def reduced(self, features: Tensor) -> Reduced:
        parts = map(self._reduced, features.split(ROWS))
        return Reduced(*map(torch.cat, zip(*parts, strict=True)))

    def _reduced(self, rows: Tensor) -> Reduced:
        points, near = (rows := self._scaled(rows)) @ self._basis, self._alike(rows)
        left, close = rows.square().sum(1) - points.square().sum(1), near.square()
        # Halfway to its close neighbours, lest an image be picked for what is peculiar to it.
        own = 1 - close.amax(1, keepdim=True)
        local = close @ (self._others @ self._basis) + own * points
        local /= close.sum(1, keepdim=True) + own
        points = F.pad((points + local) / 2, (0, 1), value=INTERCEPT)
        return Reduced(points, NOISE + left.clamp(min=0), _weight(near))

    def _scaled(self, rows: Tensor) -> Tensor:
        return F.normalize(rows).sub_(self._centre).div_(self._scale)

    def _alike(self, rows: Tensor) -> Tensor:
        return torch.cdist(rows, self._others).square_().mul_(-CROWD).exp_()


def _weight(near: Tensor) -> Tensor:
    """An image among many like it counts less, which gives a rare class its turn."""
    return (1 + near.sum(1) - near.amax(1)) ** -CROWD_POWER  # the nearest may be itself


def _landmarks(units: Tensor) -> Tensor:
    """A few rows that lie far apart. The mean and spread of all would be a common class's own."""
    nearest, found = units @ F.normalize(units.mean(0), dim=0), []
    for _ in range(LANDMARKS):
        found.append(units[nearest.argmin()])
        nearest = nearest.maximum(units @ found[-1])
    return torch.stack(found)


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
