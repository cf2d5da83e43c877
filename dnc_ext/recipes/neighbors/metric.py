"""Learns, without labels, which directions of a description tell its images' kinds apart."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from dnc_ext.recipes.neighbors.graph import clustering, nearest

COMPONENTS, SPARE_COMPONENTS = 64, 16
WHITENING = 0.25  # 0 keeps each component's spread; 1 makes them equal
ROUNDS, NEIGHBORS = 6, 12
RIDGE = 0.1  # of the mean variance between neighbours
IMAGES_PER_COMPONENT, IMAGES_PER_NEIGHBOR = 4, 12  # at least
CLUSTER_NEIGHBORS, CLUSTER_IMAGES = 8, 1500


def principal(rows: Tensor, weights: Tensor | None = None) -> Tensor:
    """The leading principal components, partly evened out, as unit rows.

    Subspace iteration finds them in time that grows in step with the rows.
    """
    if weights is None:
        weights = rows.new_full((len(rows),), 1 / len(rows))
    if rows.is_mps:  # which has QR and SVD only in the latest torch
        return principal(rows.cpu(), weights.cpu()).to(rows.device)
    rows = (rows - weights @ rows).mul_(weights.sqrt()[:, None])  # normalising undoes the scale
    count = min(COMPONENTS, math.ceil(len(rows) / IMAGES_PER_COMPONENT))
    width = min(count + SPARE_COMPONENTS, *rows.shape)
    basis = torch.randn(len(rows), width, generator=torch.Generator().manual_seed(0)).to(rows)
    for _ in range(3):
        basis = torch.linalg.qr(rows @ (rows.T @ basis)).Q
    left, spread, _ = torch.linalg.svd(basis.T @ rows, full_matrices=False)
    return F.normalize((basis @ left * spread ** (1 - WHITENING))[:, :count])


def refined(rows: Tensor, weights: Tensor | None = None) -> Tensor:
    """Unit rows, in which the directions that neighbours differ in count for less.

    Neighbours are mostly of one class, so this is discriminant analysis with their pairs for
    labels. Each round finds the neighbours anew.
    """
    if weights is None:
        weights = rows.new_full((len(rows),), 1 / len(rows))
    if rows.is_mps:
        return refined(rows.cpu(), weights.cpu()).to(rows.device)
    rows = rows - weights @ rows
    found, count = F.normalize(rows), min(NEIGHBORS, len(rows) // IMAGES_PER_NEIGHBOR)
    for _ in range(ROUNDS if count else 0):
        steps = rows[:, None] - rows[nearest(found, count, discount_hubs=True)]
        steps = steps.mul_(weights.sqrt()[:, None, None]).flatten(0, 1)
        variances, axes = torch.linalg.eigh(steps.T @ steps)
        floored = (variances + RIDGE * variances.mean()).clamp_min(1e-12)
        found = F.normalize(rows @ axes * floored.rsqrt())
    return found


def clustered(rows: Tensor) -> float:
    """How well unit rows cluster, above 0. With very few rows, all descriptions tie."""
    rows = rows[:: math.ceil(len(rows) / CLUSTER_IMAGES)]
    count = min(CLUSTER_NEIGHBORS, len(rows) // 4)
    return max(clustering(nearest(rows, count)), 0.01) if count > 1 else 1.0
