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
CLUSTER_NEIGHBORS = 8
MOST_IMAGES = 2048  # that are searched, in time that grows with their square
LEAST_VARIANCE = 1e-6  # of unit rows: under it, neighbours differ only by rounding


def principal(rows: Tensor, weights: Tensor | None = None) -> Tensor:
    """The leading principal components, partly evened out, as unit rows.

    Subspace iteration finds them in time that grows in step with the rows.
    """
    if weights is None:
        weights = rows.new_full((len(rows),), 1 / len(rows))
    if rows.is_mps:  # which has QR and SVD only in the latest torch
        return principal(rows.cpu(), weights.cpu()).to(rows.device)
    rows = (rows - weights @ rows).mul_(weights.sqrt()[:, None])  # normalising undoes the scale
    rows /= torch.linalg.vector_norm(rows, torch.inf).clamp_min(1e-30)  # lest a square overflow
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
    stride = math.ceil(len(rows) / MOST_IMAGES)
    sample, weights = rows[::stride], F.normalize(weights[::stride], p=1, dim=0)
    count = min(NEIGHBORS, len(sample) // IMAGES_PER_NEIGHBOR)
    same = torch.eye(rows.shape[1], dtype=rows.dtype, device=rows.device)
    stretch = same
    for _ in range(ROUNDS if count else 0):
        neighbors = nearest(F.normalize(sample @ stretch), count, discount_hubs=True)
        steps = (sample[:, None] - sample[neighbors]).mul_(weights.sqrt()[:, None, None])
        within = steps.flatten(0, 1).T @ steps.flatten(0, 1)
        ridge = RIDGE * within.diagonal().mean().clamp_min(LEAST_VARIANCE)
        variances, axes = torch.linalg.eigh(within + ridge * same)
        stretch = axes * variances.rsqrt()
    return F.normalize(rows @ stretch)


def clustering_of(rows: Tensor) -> float:
    """How well unit rows cluster, above 0. With very few rows, all descriptions tie."""
    rows = rows[:: math.ceil(len(rows) / MOST_IMAGES)]
    count = min(CLUSTER_NEIGHBORS, len(rows) // 4)
    return max(clustering(nearest(rows, count, break_ties=True)), 0.01) if count > 1 else 1.0
