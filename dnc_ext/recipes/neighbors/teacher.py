"""The teacher: one vector per image, whose similarities the model's output is taught."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from dnc_ext.recipes.neighbors.density import evening, rarity
from dnc_ext.recipes.neighbors.describe import Description, centred
from dnc_ext.recipes.neighbors.graph import Links, clustering, nearest, smooth, with_self

COMPONENTS, SPARE_COMPONENTS = 128, 16
WHITENING = 0.5  # 0 keeps each component's spread; 1 makes them equal
SMOOTHING_ROUNDS, OUTSIDE_ROUNDS = 8, 4  # when far = 1; with an outside model
SAY_POWER = 12  # of a description's clustering: 6% more doubles its say
SAY_NEIGHBORS, SAY_IMAGES = 8, 1500


@dataclass(frozen=True)
class Teacher:
    vectors: Tensor  # (N, d), centred, of unit length
    partners: Tensor  # (N, 1 + √N): each image, and its nearest
    weights: Tensor | None = None  # (N,): each image's chance in a draw. Version 0.1 stored none


def first_teacher(description: Description, far: float, outside: Sequence[Tensor] = ()) -> Teacher:
    """`outside` holds another model's descriptions, each (N, d)."""
    rough = _mixed(description, far, outside, None)
    guess = rarity(description.output, Links(rough, _links(len(rough))))
    vectors = _vectors(description, far, outside, guess)
    return _with_partners(vectors, evening(vectors))


def next_teacher(
    earlier: Teacher, description: Description, far: float, outside: Sequence[Tensor] = ()
) -> Teacher:
    """`earlier` keeps half of the say, so that a model cannot talk itself into its own errors."""
    weights = earlier.weights
    vectors = torch.cat([earlier.vectors, _vectors(description, far, outside, weights)], 1)
    return _with_partners(vectors, weights)


def whiten(rows: Tensor, weights: Tensor | None = None) -> Tensor:
    """The leading principal components, partly evened out, as unit rows.

    A few directions, such as overall colour, would otherwise decide every neighbour. Subspace
    iteration finds them in time that grows in step with the rows.
    """
    if weights is None:
        weights = rows.new_full((len(rows),), 1 / len(rows))
    if rows.is_mps:  # which has QR and SVD only in the latest torch
        return whiten(rows.cpu(), weights.cpu()).to(rows.device)
    rows = (rows - weights @ rows).mul_(weights.sqrt()[:, None])  # normalising undoes the scale
    width = min(COMPONENTS + SPARE_COMPONENTS, *rows.shape)
    basis = torch.randn(len(rows), width, generator=torch.Generator().manual_seed(0)).to(rows)
    for _ in range(3):
        basis = torch.linalg.qr(rows @ (rows.T @ basis)).Q
    left, spread, _ = torch.linalg.svd(basis.T @ rows, full_matrices=False)
    return F.normalize((basis @ left * spread ** (1 - WHITENING))[:, :COMPONENTS])


def _mixed(
    description: Description, far: float, outside: Sequence[Tensor], weights: Tensor | None
) -> Tensor:
    if outside:  # whichever clusters the images best is mostly the one that knows their classes
        own = description.inner() if far else description.output
        whitened = (whiten(rows, weights) for rows in (own, *outside))
        parts = [(_clustered(rows) ** SAY_POWER, rows) for rows in whitened]
    else:
        share = inner_share(far)
        parts = [(share, whiten(description.inner(), weights))] if far > 0 else []
        parts += [(1 - share, centred(description.output, weights))] if far < 1 else []
    total = sum(say for say, _ in parts)
    return torch.cat([(say / total) ** 0.5 * rows for say, rows in parts], 1)


def inner_share(far: float) -> float:
    """In doubt, the inner layers lead: too much of them costs a few points, too little a dozen."""
    return far ** (1 / 3)


def _clustered(rows: Tensor) -> float:
    """Above 0. With very few rows, all descriptions tie."""
    rows = rows[:: math.ceil(len(rows) / SAY_IMAGES)]
    count = min(SAY_NEIGHBORS, len(rows) // 4)
    return max(clustering(nearest(rows, count)), 0.01) if count > 1 else 1.0


def _vectors(
    description: Description, far: float, outside: Sequence[Tensor], weights: Tensor | None
) -> Tensor:
    mixed = _mixed(description, far, outside, weights)
    rounds = OUTSIDE_ROUNDS if outside else round(SMOOTHING_ROUNDS * inner_share(far))
    return centred(smooth(mixed, _links(len(mixed)), rounds), weights)


def _links(images: int) -> int:
    return round(images ** (1 / 3)) // 2 + 1


def _with_partners(vectors: Tensor, weights: Tensor | None) -> Teacher:
    vectors = centred(vectors, weights)
    return Teacher(vectors, with_self(nearest(vectors, round(len(vectors) ** 0.5))), weights)
