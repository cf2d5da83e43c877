"""Which images to label next: a greedy cover of the set, after MaxHerding (Bae et al., 2024)."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dnc_ext.data import Images, as_image_set
from dnc_ext.errors import InputError
from dnc_ext.files import StrPath
from dnc_ext.inference.embedded import Embedded, embed_sets
from dnc_ext.inference.embedding import ROWS
from dnc_ext.inference.prediction import Classifier, fit_calibrated
from dnc_ext.inference.similarity import first_copies
from dnc_ext.progress import Progress
from dnc_ext.settings.everyday import SUGGESTIONS

# In exp(−k · distance²), on the scale of the set's spread: what a label covers, and what crowds.
REACH, CROWD = 0.25, 4
CROWD_POWER, DOUBT_POWER, LEAST_DOUBT = 0.5, 4, 0.05  # it may be sure of a class that it never saw
MAX_CANDIDATES, CROWD_SAMPLE, LANDMARKS, REFRESHED = 6000, 2000, 32, 64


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
    labeled = [] if support is None else [as_image_set(support)]
    for each in labeled:
        each.require_labels()
    *known, pool = embed_sets(
        model, *labeled, images, size=size, precision=precision, cache=cache, progress=progress
    )
    return suggestions(pool, count, *known, random=random)


def suggestions(
    pool: Embedded, count: int, support: Embedded | None = None, *, random: bool = False
) -> Suggestions:
    known = pool.features[:0] if support is None else support.features
    firsts = first_copies(torch.cat([known, pool.features]))[len(known) :] - len(known)
    free = ((firsts == torch.arange(len(firsts))) & (pool.structure > 0)).nonzero()[:, 0]
    if not len(free):
        raise InputError("no image is left to label: each is labeled already, or blank")
    if random:
        chosen = torch.randperm(len(free), generator=torch.Generator().manual_seed(0))[:count]
    else:
        labels = free[:0] if support is None else support.images.require_labels()
        chosen = choose(pool.features[free], count, known, labels)
    positions = free[chosen].tolist()
    return Suggestions([pool.images.names[position] for position in positions], positions)


@torch.autocast("cpu", enabled=False)
def choose(features: Tensor, count: int, known: Tensor, labels: Tensor) -> Tensor:
    """Up to `count` rows of `features` (N, d), given the `known` features and their labels."""
    random, units = torch.Generator().manual_seed(0), F.normalize(features)
    spread = _spread(units)

    def kernel(rows: Tensor, columns: Tensor, sharpness: float) -> Tensor:
        return (rows @ columns.T).sub_(1).clamp_(max=0).mul_(2 * sharpness / spread).exp_()

    # An image among many like it counts less, which gives a rare class its turn.
    drawn = torch.randperm(len(units), generator=random)[:CROWD_SAMPLE]
    crowds = torch.cat([kernel(rows, units[drawn], CROWD).sum(1) for rows in units.split(ROWS)]) + 1
    crowds[drawn] -= 1  # each counts itself once
    weights = _doubt(features, known, labels) / crowds.clamp(min=1) ** CROWD_POWER
    # Priority sampling: a few rows, drawn by weight, stand in for the weight of all.
    priorities = weights / (1 - torch.rand(len(units), generator=random))
    ranked = priorities.argsort(descending=True, stable=True)
    rows, rest = ranked[:MAX_CANDIDATES], ranked[MAX_CANDIDATES:]
    weights = weights[rows].clamp(min=priorities[rest[0]].item() if len(rest) else 0)
    units, covered = units[rows], torch.zeros(len(rows))
    for part in F.normalize(known).split(ROWS) if len(known) else ():
        covered = covered.maximum(kernel(part, units, REACH).amax(0))
    return rows[_cover(kernel(units, units, REACH), weights, covered, count)]


def _spread(units: Tensor) -> float:
    """The variance of a few rows that lie far apart. That of all would be a common class's own."""
    nearest, landmarks = units @ F.normalize(units.mean(0), dim=0), []
    for _ in range(LANDMARKS):
        landmarks.append(units[nearest.argmin()])
        nearest = nearest.maximum(units @ landmarks[-1])
    return max(torch.stack(landmarks).var(0, correction=0).sum().item(), 1e-6)


def _doubt(features: Tensor, known: Tensor, labels: Tensor) -> Tensor:
    """Near 1 where the classifier's two best classes tie, and near 0 where it is sure."""
    present, labels = labels.unique(return_inverse=True)
    if len(present) < 2:
        return torch.ones(len(features))
    chances, _ = Classifier([], *fit_calibrated(known, labels, False)).best_two(features)
    return (1 + chances.diff()[:, 0]).pow(DOUBT_POWER) + LEAST_DOUBT


def _cover(kernel: Tensor, weights: Tensor, covered: Tensor, count: int) -> list[int]:
    """Each pick adds the most weighted similarity to the images that is not yet `covered`.

    A gain can only fall, so only the greatest stale ones are computed again.
    """
    gains, picks = torch.full_like(weights, torch.inf), list[int]()
    for left in range(len(weights), max(len(weights) - count, 0), -1):
        fresh = torch.zeros_like(gains, dtype=torch.bool)
        while not fresh[best := int(gains.argmax())]:
            stale = gains.topk(min(REFRESHED, left)).indices
            gains[stale], fresh[stale] = (kernel[stale] - covered).relu_() @ weights, True
        picks.append(best)
        gains[best], covered = -1, covered.maximum(kernel[best])
    return picks
