"""The teacher: one vector per image, whose similarities the model's output is taught."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from dnc_ext.recipes.neighbors.describe import Description, centred
from dnc_ext.recipes.neighbors.graph import nearest, smooth, with_self

COMPONENTS, SPARE_COMPONENTS = 128, 16
WHITENING = 0.5  # 0 keeps each component's spread; 1 makes them equal
SMOOTHING_ROUNDS = 8  # when far = 1


@dataclass(frozen=True)
class Teacher:
    vectors: Tensor  # (N, d), centred, of unit length
    partners: Tensor  # (N, 1 + √N): each image, and its nearest


def build_teacher(description: Description, far: float, earlier: Teacher | None = None) -> Teacher:
    """`earlier` keeps half of the say, so that a model cannot talk itself into its own errors."""
    images = len(description.output)
    parts = [far**0.5 * whiten(description.inner())] if far > 0 else []
    parts += [(1 - far) ** 0.5 * description.outer()] if far < 1 else []
    links = round(images ** (1 / 3)) // 2 + 1
    vectors = centred(smooth(torch.cat(parts, 1), links, round(SMOOTHING_ROUNDS * far)))
    if earlier is not None:
        vectors = centred(torch.cat([earlier.vectors, vectors], 1))
    return Teacher(vectors, with_self(nearest(vectors, round(images**0.5))))


def whiten(rows: Tensor) -> Tensor:
    """The leading principal components, partly evened out, as unit rows.

    A few directions, such as overall colour, would otherwise decide every neighbour. Subspace
    iteration finds them in time that grows in step with the rows.
    """
    if rows.is_mps:  # which has QR and SVD only in the latest torch
        return whiten(rows.cpu()).to(rows.device)
    rows = rows - rows.mean(0)
    width = min(COMPONENTS + SPARE_COMPONENTS, *rows.shape)
    basis = torch.randn(len(rows), width, generator=torch.Generator().manual_seed(0)).to(rows)
    for _ in range(3):
        basis = torch.linalg.qr(rows @ (rows.T @ basis)).Q
    left, spread, _ = torch.linalg.svd(basis.T @ rows, full_matrices=False)
    return F.normalize((basis @ left * spread ** (1 - WHITENING))[:, :COMPONENTS])
