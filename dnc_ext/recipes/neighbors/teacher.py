"""The teacher: one vector per image, whose similarities the model's output is taught."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from dnc_ext.recipes.neighbors.density import evening, rarity
from dnc_ext.recipes.neighbors.describe import Description, centred
from dnc_ext.recipes.neighbors.graph import Links, nearest, smooth, with_self

COMPONENTS, SPARE_COMPONENTS = 128, 16
WHITENING = 0.5  # 0 keeps each component's spread; 1 makes them equal
SMOOTHING_ROUNDS = 8  # when far = 1
NEAR_SAY, FAR_SAY = 0.8, 0.5  # of an outside model: far from home, inner layers are as good


@dataclass(frozen=True)
class Teacher:
    vectors: Tensor  # (N, d), centred, of unit length
    partners: Tensor  # (N, 1 + √N): each image, and its nearest
    weights: Tensor | None = None  # (N,): each image's chance in a draw. Version 0.1 stored none


def first_teacher(description: Description, far: float, outside: Tensor | None = None) -> Teacher:
    """`outside` (N, d) holds another model's features."""
    rough = _mixed(description, far, outside, None)
    guess = rarity(description.output, Links(rough, _links(len(rough))))
    vectors = _vectors(description, far, outside, guess)
    return _with_partners(vectors, evening(vectors))


def next_teacher(
    earlier: Teacher, description: Description, far: float, outside: Tensor | None = None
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
    description: Description, far: float, outside: Tensor | None, weights: Tensor | None
) -> Tensor:
    say = 0 if outside is None else NEAR_SAY + (FAR_SAY - NEAR_SAY) * far
    parts = [] if outside is None else [say**0.5 * whiten(outside, weights)]
    if far > 0:
        parts.append(((1 - say) * far) ** 0.5 * whiten(description.inner(), weights))
    if far < 1:
        parts.append(((1 - say) * (1 - far)) ** 0.5 * centred(description.output, weights))
    return torch.cat(parts, 1)


def _vectors(
    description: Description, far: float, outside: Tensor | None, weights: Tensor | None
) -> Tensor:
    mixed = _mixed(description, far, outside, weights)
    return centred(smooth(mixed, _links(len(mixed)), round(SMOOTHING_ROUNDS * far)), weights)


def _links(images: int) -> int:
    return round(images ** (1 / 3)) // 2 + 1


def _with_partners(vectors: Tensor, weights: Tensor | None) -> Teacher:
    vectors = centred(vectors, weights)
    return Teacher(vectors, with_self(nearest(vectors, round(len(vectors) ** 0.5))), weights)
