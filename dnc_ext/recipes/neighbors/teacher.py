"""The teacher: one vector for each image, such that images of one kind lie close together.

It needs no label, since an image's nearest neighbours are mostly of its own class. All of this
runs on the CPU.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dnc_ext.models import Description
from dnc_ext.recipes.neighbors.components import components_of
from dnc_ext.recipes.neighbors.graph import clustering, nearest, smoothed

COMPONENTS, IMAGES_PER_COMPONENT = 96, 4
NEIGHBORS, IMAGES_PER_NEIGHBOR = 12, 24  # in a small set, fewer are of an image's own class
ROUNDS = 8  # of refining
SHRINKAGE = 0.03  # of the covariance between neighbours, toward equal variances
EMPHASIS = 0.35  # the power of its own spread by which a refined direction is stretched
SMOOTHINGS = 4
SEARCHED_IMAGES = 2048  # of a larger set, only so many are searched in each round
TIE_BREAK = 1e-3  # in cosine, from the first row to the last


class View(NamedTuple):
    """One way to look at N images, refined."""

    vectors: Tensor  # (N, k) unit rows
    clustering: float
    is_inner: bool  # whether it has the inner layers, or else the output alone


def views_of(description: Description) -> list[View]:
    """The output's view and, if the model has inner layers, the view of all layers together.

    On images like those that it was trained on, a model's output knows most. On unfamiliar ones,
    the last layers discard what matters, and the inner ones still have it.
    """
    output, statistics = description
    return [view_of(parts) for parts in [[output], [output, *statistics]][: 1 + bool(statistics)]]


def view_of(parts: Sequence[Tensor]) -> View:
    count = min(COMPONENTS, math.ceil(len(parts[0]) / IMAGES_PER_COMPONENT))
    found = components_of(parts, [1.0] * len(parts), count)
    vectors = refined(F.normalize(found.values * found.scales))
    return View(vectors, clustering_of(vectors), len(parts) > 1)


def teacher_of(views: Sequence[Tensor], weights: Sequence[float]) -> Tensor:
    """(N, t) centred unit rows: the views' vectors joined, and averaged with their neighbours'."""
    joined = torch.cat([weight**0.5 * rows for weight, rows in zip(weights, views, strict=True)], 1)
    if count := _neighbors(len(joined)):
        joined = smoothed(joined, nearest(joined, count), SMOOTHINGS)
    joined = joined - joined.mean(0)
    axes = torch.linalg.eigh(joined.T @ joined).eigenvectors
    return F.normalize(joined @ axes[:, -COMPONENTS:])


def are_unrelated(ours: Sequence[View], theirs: Sequence[View]) -> bool:
    """Whether the two covary hardly more than they would with their rows in a random order."""
    own, other = (rows - rows.mean(0) for rows in (ours[-1].vectors, theirs[0].vectors))
    by_chance = own.square().sum() * other.square().sum() / len(own)
    return bool((own.T @ other).square().sum() < 1.25 * by_chance)


def refined(rows: Tensor) -> Tensor:
    """Unit rows, in which the directions that neighbours differ in count for less.

    This is linear discriminant analysis, with pairs of neighbours in place of labels. The result
    gives better neighbours, so it is repeated.
    """
    rows = rows - rows.mean(0)
    sample, transform = _sample(rows), torch.eye(rows.shape[1])
    for _ in range(ROUNDS if (count := _neighbors(len(sample))) else 0):
        neighbors = nearest(F.normalize(sample @ transform), count)
        steps = (sample[:, None] - sample[neighbors]).flatten(0, 1)
        variances, axes = torch.linalg.eigh(steps.T @ steps)
        whitening = axes * (variances + SHRINKAGE * variances.mean() + 1e-6).rsqrt()
        whitened = sample @ whitening
        energies, axes = torch.linalg.eigh(whitened.T @ whitened)
        transform = whitening @ axes * energies.clamp_min(0) ** (EMPHASIS / 2)
    return F.normalize(rows @ transform)


def clustering_of(rows: Tensor) -> float:
    """How well unit rows cluster, above 0. With very few rows, all views tie."""
    rows = _sample(rows)
    if (count := min(math.isqrt(len(rows)), len(rows) // IMAGES_PER_COMPONENT)) < 2:
        return 1.0
    # Equal rows must agree on their neighbours, or a perfect view would seem not to cluster.
    neighbors = nearest(rows, count, torch.linspace(TIE_BREAK, 0, len(rows)))
    return max(clustering(neighbors), 1 / len(rows))


def _neighbors(images: int) -> int:
    return min(NEIGHBORS, images // IMAGES_PER_NEIGHBOR)


def _sample(rows: Tensor) -> Tensor:
    return rows[:: math.ceil(len(rows) / SEARCHED_IMAGES)]
