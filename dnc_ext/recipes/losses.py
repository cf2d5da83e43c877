"""The objectives. Each works in float32 at least, whatever precision the model ran in."""

import torch
import torch.nn.functional as F
from torch import Tensor

STUDENT_TEMPERATURE = 0.2


def neighbor_targets(teacher: Tensor, temperature: float) -> Tensor:
    """(views, views): how much each view should resemble each other one, from unit rows."""
    return _logits(teacher, temperature).softmax(1)


def neighbor_loss(features: Tensor, targets: Tensor) -> Tensor:
    """The cross-entropy of the centred features' similarities against `neighbor_targets`."""
    features = _widened(features)
    student = F.normalize(features - features.mean(0))
    return -(targets * _logits(student, STUDENT_TEMPERATURE).log_softmax(1)).sum(1).mean()


def length_loss(features: Tensor, length: float) -> Tensor:
    """Holds the features at the source model's length. The other losses cannot see it, so it would
    drift, and a classifier with a fixed learning rate would overshoot."""
    squares = _widened(features).square().sum(1)
    return (((squares + 1e-12) / (length**2 + 1e-12)).log() / 2).square().mean()


def nt_xent(projections: Tensor, temperature: float) -> Tensor:
    """SimCLR's loss, on the first views of B images followed by their second views: (2B, d)."""
    log_odds = _logits(F.normalize(_widened(projections)), temperature).log_softmax(1)
    images = len(projections) // 2
    return -(log_odds.diagonal(images) + log_odds.diagonal(-images)).mean() / 2


def byol_loss(predictions: Tensor, targets: Tensor) -> Tensor:
    """The mean squared distance between rows that are made of unit length."""
    return (2 - 2 * F.cosine_similarity(_widened(predictions), _widened(targets))).mean()


def _logits(rows: Tensor, temperature: float) -> Tensor:
    """A row is never its own match. The mask is finite, so that a target of 0 cancels it."""
    own = torch.eye(len(rows), dtype=torch.bool, device=rows.device)
    return (rows @ rows.T / temperature).masked_fill(own, -1e9)


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
